"""torch.compile and gradients, which take the same route through Python on the CPU as on a GPU."""

import pytest
import torch
from tests.families.linear.mixer_calls import ints, mix
from tests.support.compiled_step import compiling_only_if
from torch._inductor.utils import run_and_get_code

from attngen import linear
from attngen._families.linear.cases.mixer_case import MixerCase
from attngen.linear import Replay

SLOTS = 41


def step(projection, rates, offsets, slots, accepted, pools, replay):
    q, k, v, gate, beta = projection.split([16, 16, 48, 2, 2], -1)
    q, k, v = q.view(-1, 1, 16), k.view(-1, 1, 16), v.view(-1, 2, 24)
    batch = {"cu_seqlens": offsets, "slots": slots, "pad_slot": 0}
    mixed = linear.delta_rule(
        q, k, v, gate, beta, rates, state=pools[0], replay=replay, accepted=accepted[0], **batch
    )
    replay.settle(pools[0], accepted[1], slots=slots)
    return linear.mamba2(mixed, gate, rates, k, q, state=pools[1], dt_limit=(0.1, 2.0), **batch)


def step_arguments(batch):
    torch.manual_seed(batch)
    pools = [torch.randn(SLOTS, 2, 24, 16) for _ in range(2)]
    offsets, slots = ints(range(0, 3 * batch + 1, 3)), torch.randperm(SLOTS - 1)[:batch] + 1
    projection = torch.randn(3 * batch, 84).bfloat16()
    accepted = [ints([count] * batch) for count in (0, 2)]
    return projection, -torch.rand(2), offsets, slots, accepted, pools, Replay.of(pools[0])


def test_one_graph_serves_every_batch_and_copies_no_pool():
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for index, batch in enumerate((3, 5, 17)):
        traced, eager = step_arguments(batch), step_arguments(batch)
        for pool in (*traced[5], *traced[6]):
            torch._dynamo.mark_static(pool)
        with compiling_only_if(index == 0):
            found, sources = (compiled(*traced), []) if index else run_and_get_code(compiled, *traced)
        torch.testing.assert_close((found, traced), (step(*eager), eager), rtol=0, atol=0)
        assert not any(map(torch.equal, traced[5], step_arguments(batch)[5]))
        if not index:
            allocations = [line for line in sources[0].splitlines() if "= empty_strided_cpu(" in line]
            assert allocations and not [line for line in allocations if f"(({SLOTS}," in line]


@pytest.mark.parametrize(
    "case",
    [
        MixerCase("kda", gate="bounded", beta="doubled", scale=0.3, states="second_slots", checkpoints=2),
        MixerCase("gdn", gate="activated", states="tree", has_fresh=True, layout="padded"),
        MixerCase("mamba2", skip="channel", skips_softplus=True, states="result", brings_out=False),
    ],
    ids=lambda case: case.mixer,
)
def test_options_survive_compilation(case):
    case = MixerCase(**vars(case) | {"dims": (8, 16), "lengths": (5, 3)})
    traced, eager = (
        {k: x.clone() if torch.is_tensor(x) else x for k, x in case.arguments().items()} for _ in "te"
    )
    torch.compiler.reset()
    found = torch.compile(case.operation, fullgraph=True, backend="aot_eager")(**traced)
    torch.testing.assert_close((found, traced), (mix(eager), eager), rtol=0, atol=0, equal_nan=True)


def test_backward_raises_rather_than_dropping_a_gradient():
    given = MixerCase(
        dims=(8, 8), lengths=(3,), layout="batched", states="none", brings_out=False
    ).arguments()
    out = mix(given, a_log=given["a_log"].clone().requires_grad_())
    with pytest.raises(RuntimeError, match="attngen is forward-only"):
        out.sum().backward()
