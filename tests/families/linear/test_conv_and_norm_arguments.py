"""What the convolution and the norm refuse, on the CPU and in the library, and how they compile."""

import pytest
import torch
from hypothesis import given, settings
from tests.support.parity import LIMIT, assert_same_verdict, spoiled_calls

import attngen
from attngen._core.verifying.twins import Arena
from attngen._families.linear.cases.causal_conv import DRAFT_FORMS, PLAIN_FORMS, ConvCase
from attngen._families.linear.cases.gated_norm import NormCase
from attngen.linear import causal_conv, gated_norm

# Parts of the messages about values in tensors.
BAD_VALUES = (", but request ", "rows of its own")


def arguments_of(case):
    found = case.arguments(Arena("cpu"))
    return {name: value.clone() if torch.is_tensor(value) else value for name, value in found.items()}


def conv_arguments(form="slots", **fields):
    return arguments_of(ConvCase(form, **{"lengths": (1, 4, 3), "channels": 4} | fields))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


CONV, NORM = conv_arguments(out_layout="dense"), arguments_of(NormCase(group_size=4, groups=2, out="dense"))
CALLS = [
    (causal_conv, conv_arguments(form, ragged=index % 2 == 0, out_layout="dense"))
    for index, form in enumerate((*PLAIN_FORMS, *DRAFT_FORMS))
] + [(gated_norm, NORM)] * 4


@settings(max_examples=250)
@given(spoiled_calls(CALLS))
def test_both_refuse_the_same_calls(library_dir, call):
    assert_same_verdict(*call, value_errors=BAD_VALUES)


@pytest.mark.parametrize(
    ("operation", "changes", "message"),
    [
        (causal_conv, {"weight": zeros(4, 5)}, "weight must have a width from 2 to 4, got 5"),
        (causal_conv, {"weight": zeros(4, 1)}, "weight must have a width from 2 to 4, got 1"),
        (causal_conv, {"state": zeros(16, 2, 4)}, "state must have at least 3 columns, got 2"),
        (causal_conv, {"initial_state": zeros(3, 2, 4)}, "initial_state must have at least 3 columns"),
        (causal_conv, {"slots": None}, "state must have a slot for each of the 3 requests"),
        (causal_conv, {"activation": "swish"}, "activation must be 'silu' or None"),
        (gated_norm, {"group_size": 3}, "group_size must divide the 8 channels, got 3"),
        (gated_norm, {"group_size": 0}, "group_size must be at least 1"),
        (gated_norm, {"gate": zeros(6, 8)}, "gate must have 3 axes like x, got 2"),
        (gated_norm, {"gate": None, "gates_first": True}, "gates_first needs gate"),
        (gated_norm, {"gate": None, "activation": "sigmoid"}, "activation='sigmoid' needs gate"),
        (gated_norm, {"activation": None}, "activation must be 'silu' or 'sigmoid'"),
        (gated_norm, {"eps": -1.0}, "eps must be finite and at least 0"),
    ],
)
def test_a_refusal_names_the_argument(library_dir, operation, changes, message):
    arguments = (CONV if operation is causal_conv else NORM) | changes
    with pytest.raises(ValueError, match=message):
        operation(**arguments)
    with pytest.raises(ValueError, match=message):
        attngen.explain(operation, sm=90, **arguments)


def test_the_kernel_takes_groups_of_up_to_16384(library_dir):
    assert attngen.explain(gated_norm, zeros(1, 16384), eps=0.0, sm=90) == ["gated_norm_sm90_portable"]
    with pytest.raises(ValueError, match=f"must be at most 16384, got 16385.*{LIMIT}"):
        attngen.explain(gated_norm, zeros(1, 16385), eps=0.0, sm=90)


def step(projection, weight, state, slots, accepted):
    x, gate = projection.split(8, -1)
    mixed = causal_conv(x, weight, state=state.mT, slots=slots, accepted=accepted, pad_slot=0)
    return gated_norm(mixed, gate, weight[:, 0], eps=1e-5, gates_first=True, group_size=4)


def step_arguments(batch):
    torch.manual_seed(batch)
    tensors = (torch.randn(shape).bfloat16() for shape in ((batch, 2, 16), (8, 4), (20, 8, 6)))
    return *tensors, torch.arange(batch), torch.arange(batch) % 3


def test_one_compiled_graph_serves_every_batch_and_updates_the_state_in_place():
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, batch in enumerate((3, 5)):
        traced, eager = step_arguments(batch), step_arguments(batch)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = compiled(*traced)
        torch.testing.assert_close((found, traced), (step(*eager), eager), rtol=0, atol=0)
        assert not torch.equal(traced[2], step_arguments(batch)[2])


@pytest.mark.parametrize(
    ("operation", "case"),
    [
        (causal_conv, ConvCase("prefix hits", activation=None)),
        (causal_conv, ConvCase("widened from a second pool", ragged=False)),
        (gated_norm, NormCase(gating="sigmoid")),
    ],
)
def test_options_survive_compilation(operation, case):
    traced, eager = arguments_of(case), arguments_of(case)
    torch.compiler.reset()
    traced["result"] = torch.compile(operation, fullgraph=True, backend="aot_eager")(**traced)
    eager["result"] = operation(**eager)
    assert all(torch.equal(traced[name], value) for name, value in eager.items() if torch.is_tensor(value))
