import math

import pytest
import torch

import attngen
from attngen._families.generation.operations import DECODER_STEP, PROCESS_LOGITS

FALLING = [4.0, 3.0, 2.0, 1.0, 0.0]


def generate(device, logits=FALLING, prompt=(), steps=6, **settings):
    """One request, greedy by default, on the same logits at every step."""
    decoder = attngen.Decoder(1, len(logits), len(prompt) + steps, device=device, embedding_bias=True)
    decoder.add(0, prompt, **{"temperature": 0} | settings)
    rows = torch.tensor([logits], device=device)
    for _ in range(steps + 1):
        decoder.step(rows)
    assert decoder.all_finished()
    return decoder.result(0)


@pytest.mark.parametrize(
    ("settings", "tokens", "reason"),
    [
        ({}, [0] * 6, "length"),
        ({"max_new_tokens": 2}, [0, 0], "length"),
        ({"end_tokens": 0}, [0], "end_token"),
        ({"end_tokens": 0, "max_new_tokens": 1}, [0], "end_token"),
        ({"end_tokens": [0], "min_new_tokens": 1}, [1, 0], "end_token"),
        ({"end_tokens": [1, 0], "min_new_tokens": 2, "prompt": [4] * 5}, [2, 2, 0], "end_token"),
        ({"embedding_bias": torch.tensor([0, 0, 2.5, 0, 0])}, [2] * 6, "length"),
        ({"repetition_penalty": 1.6, "prompt": [0]}, [1, 0, 0, 0, 0, 0], "length"),
        ({"repetition_penalty": 3, "logits": [-1.0, -2.0]}, [0, 1, 0, 0, 0, 0], "length"),
        ({"presence_penalty": 2.5}, [0, 1, 2, 0, 0, 0], "length"),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1, 2], "length"),
        ({"presence_penalty": 1.2, "temperature": 2, "top_k": 1}, [0, 1, 2, 0, 0, 0], "length"),
        ({"no_repeat_ngram_size": 2}, [0, 0, 1, 0, 2, 0], "length"),
        ({"no_repeat_ngram_size": 1, "prompt": [1]}, [0, 2, 3, 4], "invalid_logits"),
        ({"no_repeat_ngram_size": 40, "prompt": [0] * 38}, [0, 0, 1, 0, 0, 0], "length"),
        ({"bad_words": [[0], [1, 1, 1]]}, [1, 1, 2, 1, 1, 2], "length"),
        ({"bad_words": [[4, 0]], "prompt": [4]}, [1, 0, 0, 0, 0, 0], "length"),
        ({"stop_words": [[1], [4, 0, 0]], "prompt": [4]}, [0, 0], "stop_word"),
        ({"stop_words": [[4]], "prompt": [4]}, [0] * 6, "length"),
        ({"logits": [0, math.nan]}, [], "invalid_logits"),
    ],
    ids=str,
)
def test_each_setting_by_hand(device, settings, tokens, reason):
    result = generate(device, **settings)
    assert (result.tokens, result.finish_reason) == (tokens, reason)


def test_log_probs_come_after_bans_and_before_filters(device):
    result = generate(device, steps=2, temperature=2, top_k=1, bad_words=[[0]])
    assert result.log_probs == pytest.approx(
        [(torch.tensor(FALLING[1:]) / 2).log_softmax(0)[0].item()] * 2, 1e-5
    )


def test_top_p_decays_to_its_floor_and_resets_on_the_new_token(device):
    decay = {"top_p": 0.9, "top_p_decay": 0.6, "top_p_floor": 0.2, "top_p_reset_token": 2}
    tokens = generate(device, [0.0] * 13, steps=80, temperature=1, seed=3, **decay).tokens
    top_p = 0.9
    for offset, token in enumerate(tokens):
        assert token == attngen.reference.sample(torch.zeros(1, 13), top_p=top_p, seed=3, offset=offset)
        top_p = 0.9 if token == 2 else max(0.6 * top_p, 0.2)
    assert 2 in tokens
    assert max(tokens[10:]) > 7


def test_idle_rows_give_padding_and_change_nothing(device):
    decoder = attngen.Decoder(4, 5, 8, device=device, pad_token=4)
    for slot in range(3):
        decoder.add(slot, torch.tensor([3], device=device), temperature=0)
    decoder.remove(1)
    slots = torch.tensor([1, -1, 2, 3], dtype=torch.int32, device=device)
    assert decoder.step(torch.tensor([FALLING] * 4, device=device), slots).tolist() == [4, 4, 0, 4]
    assert (decoder.lengths.tolist(), decoder.finished.tolist()) == ([1, 0, 2, 0], [0, 8, 0, 8])
    assert decoder.result(0) == ([], [], None)
    assert not decoder.all_finished()


def test_one_graph_serves_requests_that_join_later_and_nothing_waits(cuda):
    captured, eager = (attngen.Decoder(3, 50257, 64, device=place) for place in (cuda, "cpu"))
    logits = torch.zeros(3, 50304, dtype=torch.bfloat16, device=cuda)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = captured.step(logits)
    for step in range(12):
        logits.normal_(std=3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for decoder in (captured, eager):
                if step % 2:
                    decoder.add(step % 3, [step], seed=step, top_p=0.8, max_new_tokens=5, presence_penalty=1)
                elif step == 8:
                    decoder.remove(1)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(tokens.cpu(), eager.step(logits.cpu()))
    assert torch.equal(captured.tokens.cpu(), eager.tokens)
    assert torch.equal(captured.finished.cpu(), eager.finished)


def test_a_step_on_the_callers_tensors_can_drop_the_end_token(device):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    by_step = torch.zeros(4, 3, device=device)
    arguments = {
        "logits": torch.tensor([[99.0, 0], [0, 99], [0, 99]], device=device),
        "out": ints([9] * 3),
        "finished": ints([0] * 3).byte(),
        "vocab_size": 2,
        "tokens": ints([[7] * 4] * 3),
        "lengths": ints([1, 2, 4]),
        "end_tokens": ints([[1]]).expand(3, 1),
        "embedding_bias": torch.tensor([[-99.0, 0]], device=device).half().expand(3, 2),
        "top_k": ints([1]).expand(3),
        "log_probs": by_step.T,
        "drop_end_token": True,
    }
    DECODER_STEP.run(arguments)
    assert arguments["tokens"].tolist() == [[7, 0, 7, 7], [7, 7, 1, 7], [7] * 4]
    assert (arguments["lengths"].tolist(), arguments["finished"].tolist()) == ([2, 2, 4], [0, 1, 4])
    assert by_step[1].tolist() == pytest.approx([-math.log(2), 0, 0], 1e-5)


def test_beams_share_settings_but_not_histories(device):
    tokens = torch.tensor([[0], [1], [0], [1]], dtype=torch.int32, device=device)
    logits, penalties = torch.zeros(4, 2, device=device), torch.tensor([1.0, 2.0], device=device)
    out, lengths = torch.empty_like(logits), tokens.new_ones(4)
    histories = {"tokens": tokens, "lengths": lengths, "rows_per_setting": 2}
    PROCESS_LOGITS.run({"logits": logits, "out": out, "presence_penalty": penalties, **histories})
    assert out.tolist() == [[-1, 0], [0, -1], [-2, 0], [0, -2]]


@pytest.mark.parametrize("penalty", [1.0, 1.4])
@pytest.mark.parametrize("ngram_size", [0, 2, 3])
def test_greedy_results_equal_those_of_transformers(device, penalty, ngram_size):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=24, **sizes)).eval()
    prompts, ends, bias = torch.randint(24, (8, 6)), [2, 17], torch.zeros(24)
    bad_words = [[5], *torch.randint(24, (40, 2)).tolist(), *torch.randint(24, (40, 3)).tolist()]
    bias[9] = 0.125
    shared = {"repetition_penalty": penalty, "no_repeat_ngram_size": ngram_size}
    shared |= {"min_new_tokens": 7, "max_new_tokens": 30}
    theirs = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        eos_token_id=ends,
        pad_token_id=5,
        bad_words_ids=bad_words,
        sequence_bias=[[[9], 0.125]],
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
        **shared,
    )

    decoder = attngen.Decoder(8, 24, 40, device=device, pad_token=5, max_word_tokens=256, embedding_bias=True)
    for slot, prompt in enumerate(prompts):
        decoder.add(
            slot, prompt, temperature=0, end_tokens=ends, bad_words=bad_words, embedding_bias=bias, **shared
        )
    ours = torch.stack([decoder.step(logits.to(device)) for logits in theirs.logits], 1).cpu().long()
    assert decoder.all_finished()
    assert torch.equal(ours, theirs.sequences[:, 6:])
    log_probs = torch.stack(theirs.scores, 1).log_softmax(-1).gather(-1, ours[..., None])[..., 0]
    torch.testing.assert_close(decoder.cum_log_probs.cpu(), log_probs.masked_fill(ours == 5, 0).sum(1))
