"""What the library and the CPU path refuse. The library answers through `explain`, which needs no GPU."""

import inspect
import math
from functools import partial

import pytest
import torch

import attngen
from attngen._families.generation.operations import DECODER_STEP
from attngen_families.generation.decoder import DecoderStep

floats, ints = torch.zeros, partial(torch.zeros, dtype=torch.int32)


@pytest.fixture(params=["cpu", "library"])
def call(request):
    if request.param == "cpu":
        return lambda operation, **arguments: operation(**arguments)
    request.getfixturevalue("library_dir")
    return partial(attngen.explain, sm=90)


@pytest.fixture
def decoder():
    return attngen.Decoder(2, 10, 8, device="cpu", max_end_tokens=2, max_word_tokens=3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("logits", x) for x in (floats(10), floats(2, 0), ints(2, 10), floats(2, 10).double(), [[0.0]])),
        *(("temperature", x) for x in (-1, math.nan, math.inf, "1", [1.0], [1, -1], floats(2).double())),
        *(("top_k", x) for x in (-1, 1.5, True, ints(3), ints(2).long())),
        *(("top_p", x) for x in (-0.1, 1.1, math.nan, floats(2, 1))),
        *(("min_p", x) for x in (-0.1, 2)),
        *(("seed", x) for x in (2**64, 0.5, ints(2))),
        ("offset", floats(2)),
        *(("out", x) for x in (ints(3), ints(2).long())),
    ],
)
def test_sample_names_the_bad_argument(call, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        call(attngen.sample, **{"logits": floats(2, 10), name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", -1.0), ("top_p", math.nan), ("min_p", 2.0), ("top_k", -1)]
)
def test_values_in_cpu_tensors_are_checked(name, value):
    values = torch.tensor([1, value], dtype=torch.int32 if name == "top_k" else torch.float32)
    with pytest.raises(ValueError, match=name):
        attngen.sample(floats(2, 10), **{name: values})


@pytest.mark.parametrize(("name", "value"), [("logits", floats(10, 2).T), ("out", ints(1).expand(2))])
def test_the_library_refuses_layouts_that_it_cannot_use(library_dir, name, value):
    with pytest.raises(ValueError, match=name):
        attngen.explain(attngen.sample, **{"logits": floats(2, 10), name: value}, sm=90)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("slot", x) for x in (-1, 2, 0.0)),
        *(("prompt", x) for x in ([10], [-1], [1] * 8, "text", 3, ints(1, 2), floats(2))),
        *(("max_new_tokens", x) for x in (0, 7)),
        *(("end_tokens", x) for x in (10, [1, 2, 3])),
        *(("bad_words", x) for x in ([1, 2], [[]], [[1, 2], [3, 4]], 3)),
        ("stop_words", [[10]]),
        ("min_new_tokens", -1),
        ("temperature", -1),
        ("repetition_penalty", 0),
        ("presence_penalty", math.inf),
        ("frequency_penalty", math.nan),
        ("no_repeat_ngram_size", -1),
        ("embedding_bias", floats(10)),
        ("top_p_decay", 0),
        ("top_p_floor", 0.6),
        ("top_p_reset_token", 10),
    ],
)
def test_a_refused_request_changes_nothing(decoder, name, value):
    decoder.add(0, [5], top_k=3)
    before = {name: tensor.clone() for name, tensor in decoder._requests.tensors.items()}
    with pytest.raises((ValueError, TypeError), match=name):
        decoder.add(**{"slot": 0, "prompt": [1, 2], "top_p": 0.5, name: value})
    torch.testing.assert_close(decoder._requests.tensors, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("logits", x) for x in (floats(2, 9), floats(3, 10), floats(2, 1, 10), ints(2, 10))),
        *(("slots", x) for x in (ints(3), ints(2).long(), [0, 1])),
        ("out", floats(2)),
    ],
)
def test_a_step_names_the_bad_argument(call, decoder, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        call(decoder.step, **{"logits": floats(2, 10), name: value})


@pytest.mark.parametrize("name", [p.name for p in DecoderStep.checked_tensors() if p.name != "logits"])
@pytest.mark.parametrize("spoil", [lambda x: x[:1], torch.Tensor.double], ids=["shape", "dtype"])
def test_every_tensor_of_a_step_is_checked(call, name, spoil):
    tensors = attngen.Decoder(2, 10, 8, device="cpu", embedding_bias=True)._requests.tensors
    tensors |= {"out": ints(2), "slots": ints(2) - 1}
    tensors[name] = spoil(tensors[name])
    with pytest.raises(ValueError, match=r"\[slots\] = \[1\]|tokens" if name == "tokens" else name):
        call(lambda: DECODER_STEP.run({"logits": floats(2, 10), "vocab_size": 10, **tensors}))


@pytest.mark.parametrize("slots", [[0, 0], [0, 2], [-2, 0]])
def test_slots_on_the_cpu_are_checked(decoder, slots):
    with pytest.raises(ValueError, match="slots"):
        decoder.step(floats(2, 10), torch.tensor(slots, dtype=torch.int32))


@pytest.mark.parametrize("searches", [False, True])
def test_an_option_that_is_left_out_has_the_default_of_the_signature(searches):
    make = partial(attngen.BeamSearch, 1, 2) if searches else partial(attngen.Decoder, 1)
    left_out, given = make(10, 8, device="cpu"), make(10, 8, device="cpu")
    defaults = {name: p.default for name, p in inspect.signature(given.add).parameters.items()}
    required = {"slot": 0, "prompt": [1]} | ({} if searches else {"seed": 1})
    left_out.add(**required)
    given.add(**defaults | required)
    for state in ("_processing", "_stepping") if searches else ("_state",):
        torch.testing.assert_close(
            *(getattr(each, state).arguments for each in (left_out, given)), rtol=0, atol=0
        )


def test_an_empty_slot_has_no_result(decoder):
    with pytest.raises(ValueError, match="slot 1 holds no request"):
        decoder.result(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_one_kernel_serves_each_operation(library_dir, decoder, dtype):
    logits = floats(2, 13, dtype=dtype)[:, 1:]
    assert attngen.explain(attngen.sample, logits, seed=2**64 - 1, sm=90) == ["sample_sm90_portable"]
    assert attngen.explain(decoder.step, logits, sm=90) == ["decoder_sm90_portable"]
    assert attngen.explain(attngen.sample, logits[:0], sm=90) == []


def test_workspaces_have_the_documented_size(library_dir):
    logits, decoder = (
        torch.empty(70000, 128256, device="meta"),
        attngen.Decoder(70000, 128256, 2, device="meta"),
    )
    spans = 70000 * 1002
    assert attngen.workspace_size(attngen.sample, logits, sm=90) == 12 * spans
    assert attngen.workspace_size(decoder.step, logits, sm=90) == 524 * spans
