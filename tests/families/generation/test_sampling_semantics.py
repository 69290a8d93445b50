"""The CPU path, against Transformers and under torch.compile. tests/gpu has the cases worked out by hand."""

import pytest
import torch

import attngen


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(20, 0.8, 0.0), (300, 0.5, 0.2), (5, 1.0, 0.01)])
def test_probabilities_equal_those_of_transformers(top_k, top_p, min_p):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    logits = 2 * torch.randn(16, 300, generator=torch.Generator().manual_seed(0))
    chain = warpers.LogitsProcessorList(
        [
            warpers.TemperatureLogitsWarper(0.7),
            warpers.TopKLogitsWarper(top_k),
            warpers.TopPLogitsWarper(top_p),
            warpers.MinPLogitsWarper(min_p),
        ]
    )
    ours = attngen.reference.sampling_probabilities(
        logits, temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p
    )
    torch.testing.assert_close(ours, chain(None, logits.double()).softmax(-1))


def test_tokens_follow_the_seed_in_any_form_and_not_the_row():
    logits, seeds = torch.zeros(4, 1000), [5, 6, 7, 2**64 - 1]
    alone = [attngen.sample(logits[:1], seed=seed, offset=2**40).item() for seed in seeds]
    assert len(set(alone)) == 4
    assert attngen.sample(logits, seed=seeds[::-1], offset=[2**40] * 4).tolist() == alone[::-1]
    assert (
        attngen.sample(logits, seed=torch.tensor([5, 6, 7, -1]), offset=torch.tensor(2**40)).tolist() == alone
    )
    assert attngen.sample(logits, seed=seeds).tolist() != alone


def test_a_slot_forgets_its_last_request():
    logits = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        used, fresh = (attngen.Decoder(1, 20, 12, device="cpu", embedding_bias=True) for _ in range(2))
    used.add(
        0, range(9), top_k=1, bad_words=[[3]], embedding_bias=-9 * logits[0], top_p_decay=0.1, end_tokens=2
    )
    used.step(logits)
    for decoder in (used, fresh):
        decoder.add(0, [1], seed=4)
        while not decoder.all_finished():
            decoder.step(logits)
    torch.testing.assert_close(used._requests.tensors, fresh._requests.tensors, rtol=0, atol=0)


def test_log_probs_refuse_a_backward_pass():
    _, log_probs = attngen.sample(torch.zeros(2, 5, requires_grad=True), return_log_probs=True)
    with pytest.raises(RuntimeError, match="forward-only"):
        log_probs.sum().backward()


def test_one_compiled_graph_serves_every_batch():
    def step(decoder, logits, slots):
        tokens = attngen.sample(logits, temperature=0.8, top_k=9, top_p=0.9, seed=slots.long(), offset=3)
        return tokens, decoder.step(logits, slots)

    traced, eager = decoders = [attngen.Decoder(7, 20, 12, device="cpu") for _ in range(2)]
    for decoder in decoders:
        for slot in range(7):
            decoder.add(slot, [slot], seed=slot, presence_penalty=1)
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, rows in enumerate((3, 5, 4)):
        arguments = torch.randn(rows, 24), torch.arange(rows, dtype=torch.int32)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = compiled(traced, *arguments)
        torch.testing.assert_close(found, step(eager, *arguments), rtol=0, atol=0)
    torch.testing.assert_close(traced._requests.tensors, eager._requests.tensors, rtol=0, atol=0)
