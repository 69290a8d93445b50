"""What the mixers refuse and what they plan, on the CPU path and in the library."""

import subprocess

import pytest
import torch
from hypothesis import given, settings
from tests.families.linear.mixer_calls import each_mixer, ints, mix
from tests.support.parity import LIMIT, assert_same_verdict, spoiled_calls

import attngen
from attngen import linear
from attngen.linear import Replay


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def tokens(mixer, *shape, heads=(2, 4), dims=(16, 8), dtype=torch.bfloat16, device="cpu"):
    def tensor(*rest):
        return torch.ones(*shape, *rest, dtype=dtype, device=device)

    keys, values, gates = tensor(heads[0], dims[0]), tensor(heads[1], dims[1]), tensor(heads[1])
    rates = torch.ones(heads[1], device=device)
    if mixer == "mamba2":
        return {"x": values, "dt": gates, "a": -rates, "b": keys, "c": keys}
    gate = tensor(heads[1], dims[0]) if mixer == "kda" else gates
    return {"q": keys, "k": keys, "v": values, "gate": gate, "beta": gates, "a_log": rates}


def explain(arguments, **options):
    return attngen.explain(
        linear.delta_rule if "q" in arguments else linear.mamba2, **arguments | options, sm=90
    )


GDN, KDA, MAMBA = (tokens(mixer, 2, 3) for mixer in ("gdn", "kda", "mamba2"))
POOL = ones(5, 4, 8, 16, dtype=torch.float32)
LOGS = Replay.of(POOL, 4)
POOLED = {"state": POOL, "slots": ints([3, 1])}
DRAFTS = {"state": POOL, "draft_slots": ints([[0, 1, 2], [3, 4, -1]]), "accepted": ints([1, 2])}
REPLAY = POOLED | {"replay": LOGS, "accepted": ints([0, 0])}
CHECKPOINTS = {"checkpoint_slots": ints([[0], [-1]]), "checkpoint_offsets": ints([[1], [1]])}

REFUSALS = [
    (tokens("gdn", 2, 3, heads=(3, 4)), "multiple of the 3"),
    (GDN | {"k": ones(2, 3, 2, 8)}, "k must have shape"),
    (GDN | {"v": GDN["v"].half()}, "v must"),
    (GDN | {"a_log": None}, "a_log"),
    (GDN | {"activated_gate": True}, "activated_gate"),
    (GDN | {"activated_beta": True, "doubles_beta": True}, "doubles_beta"),
    (GDN | {"dt_bias": ones(4, 16)}, "dt_bias must have shape"),
    (KDA | {"dt_bias": ones(4)}, "dt_bias must have shape"),
    (KDA | {"lower_bound": 5.0}, "lower_bound must be negative"),
    (KDA | {"lower_bound": 0.0}, "lower_bound"),
    (KDA | {"lower_bound": -torch.inf}, "lower_bound"),
    (GDN | {"scale": 0.0}, "scale must be positive"),
    (MAMBA | {"dt_limit": (2.0, 1.0)}, "dt_limit"),
    (MAMBA | {"dt_limit": (0.0, torch.nan)}, "dt_limit"),
    (GDN | {"state": POOL}, "a slot for each of the 2 requests"),
    (GDN | {"initial_state": POOL}, "a slot for each of the 2 requests"),
    (GDN | POOLED | {"state": POOL.mT.contiguous()}, "state must have shape"),
    (GDN | {"slots": ints([0, 1])}, "slots needs state"),
    (GDN | {"has_initial_state": True}, "has_initial_state needs state"),
    (GDN | POOLED | {"has_initial_state": False, "read_slots": ints([0, 1])}, "has_initial_state=False"),
    (GDN | POOLED | {"checkpoint_slots": ints([[0], [2]])}, "checkpoint_offsets"),
    (GDN | POOLED | {"accepted": ints([1, 1])}, "draft_slots or replay"),
    (GDN | POOLED | {"parents": ints([[-1], [-1]])}, "parents needs draft_slots"),
    (GDN | DRAFTS | POOLED, "draft_slots"),
    (GDN | REPLAY | {"accepted": None}, "accepted"),
    (GDN | REPLAY | CHECKPOINTS, "checkpoint_slots"),
    (GDN | REPLAY | {"replay": Replay.of(POOL[:4])}, "replay.log (must have|has) shape"),
    (GDN | REPLAY | {"replay": Replay.of(POOL.mT)}, "replay.log (must have|has) shape"),
]
each_refusal = pytest.mark.parametrize(("arguments", "message"), REFUSALS, ids=[text for _, text in REFUSALS])


@each_refusal
def test_the_cpu_path_refuses_and_writes_nothing(arguments, message):
    with pytest.raises(ValueError, match=message):
        mix(arguments)
    assert (POOL == 1).all() and not LOGS.log.any() and not LOGS.counts.any()


@each_refusal
def test_the_library_refuses(library_dir, arguments, message):
    with pytest.raises(ValueError, match=message):
        explain(arguments)


@pytest.mark.parametrize(
    "arguments",
    [MAMBA | {"dt_limit": 1.0}, MAMBA | {"dt_limit": (None, None)}, GDN | REPLAY | {"replay": POOL}],
    ids=["one limit", "no limits", "no Replay"],
)
def test_wrong_types(arguments):
    with pytest.raises(TypeError, match=r"dt_limit must be two numbers|replay must be"):
        mix(arguments)


@pytest.mark.parametrize("arguments", [POOLED | {"initial_state": POOL[:2]}, {"out": GDN["v"]}])
def test_what_is_written_may_overlap_nothing(arguments):
    with pytest.raises(ValueError, match="overlap"):
        mix(GDN | arguments)


def test_a_log_needs_a_pool_and_room():
    with pytest.raises(ValueError, match="capacity"):
        Replay.of(POOL, 0)
    with pytest.raises(ValueError, match="state has shape"):
        Replay.of(POOL[0])


@pytest.mark.parametrize(
    "arguments",
    [
        tokens("gdn", 1, 70, dims=(12, 8)),
        tokens("gdn", 1, 1, dims=(16, 12)),
        tokens("gdn", 1, 70, dims=(136, 8)),
        tokens("mamba2", 1, 1, dims=(264, 8)),
        KDA | {"gate": ones(2, 3, 4, 32)[..., ::2]},
        KDA | {"gate": ones(2, 3, 4, 24)[..., 1:17]},
        GDN | POOLED | {"state": POOL.mT.contiguous().mT},
    ],
    ids=[
        "key_dim",
        "value_dim",
        "wide chunks",
        "wide steps",
        "strided gate",
        "unaligned gate",
        "transposed pool",
    ],
)
def test_limits_of_the_kernels_are_not_the_cpu_path_s(library_dir, arguments):
    with pytest.raises(ValueError) as refusal:
        explain(arguments)
    assert LIMIT in str(refusal.value)
    assert mix(arguments).isfinite().all()


def settle(log, counts, **arguments):
    Replay(log, counts).settle(**arguments)


def with_replay(log, counts, **arguments):
    linear.delta_rule(**arguments, replay=Replay(log, counts))


def with_limits(least, most, **arguments):
    linear.mamba2(**arguments, dt_limit=(least, most))


RAGGED = {"cu_seqlens": ints([0, 1, 3]), "seq_lens": ints([1, 1]), "out": ones(3, 4, 8)}
PREFIXES = POOLED | CHECKPOINTS | {"read_slots": ints([2, 2]), "has_initial_state": ints([1, 0]).bool()}
FLAGS = dict.fromkeys(
    ["doubles_beta", "activated_gate", "activated_beta", "skips_norm", "batch_invariant"], False
)
CALLS = [
    (linear.delta_rule, tokens("gdn", 3) | RAGGED | PREFIXES | {"dt_bias": ones(4), "pad_slot": 4}),
    (linear.delta_rule, KDA | FLAGS | {"dt_bias": ones(4, 16), "lower_bound": -5.0, "scale": 0.5}),
    (linear.delta_rule, GDN | DRAFTS | {"parents": ints([[-1, 0, 0]] * 2)}),
    (
        linear.mamba2,
        MAMBA | {"state": POOL[:2], "initial_state": POOL[2:4], "d": ones(4, 8), "dt_bias": ones(4)},
    ),
    (with_limits, MAMBA | {"least": 0.1, "most": 2.0, "skips_softplus": True, "d": ones(4)}),
    (with_replay, KDA | POOLED | LOGS._asdict() | {"accepted": ints([0, 0])}),
    (settle, POOLED | LOGS._asdict() | {"accepted": ints([0, 0]), "pad_slot": 0}),
]


@given(spoiled_calls(CALLS))
@settings(max_examples=400)
def test_a_spoiled_call_gets_one_verdict(library_dir, call):
    assert_same_verdict(*call, value_errors=(", but request", "rows of its own"))


STEP = "linear_step_sm90_portable"


@each_mixer
def test_a_ragged_call_with_no_more_tokens_than_requests_needs_one_kernel(library_dir, mixer):
    steps = {"cu_seqlens": ints(list(range(21)))}
    assert explain(tokens(mixer, 20) | steps) == [STEP]
    assert len(explain(tokens(mixer, 21) | steps)) == 2
    assert len(explain(tokens(mixer, 20) | steps | {"batch_invariant": True})) == 2


@each_mixer
def test_shapes_that_prove_short_requests_need_one_kernel(library_dir, mixer):
    offsets = {"cu_seqlens": ints([0, 1, 2])}
    drafts = {"state": POOL, "draft_slots": ints([[0] * 12] * 2)}
    short = [tokens(mixer, 100, 8), tokens(mixer, 8) | offsets, tokens(mixer, 2, 12) | drafts]
    assert [explain(call) for call in [*short, tokens(mixer, 20) | offsets | REPLAY]] == [[STEP]] * 4
    for call in (tokens(mixer, 1, 9), tokens(mixer, 9) | offsets, short[0] | {"batch_invariant": True}):
        step, chunks = explain(call)
        assert step == STEP and chunks.startswith("linear_sm90_hopper") and mixer in chunks


@pytest.mark.parametrize(("key_dim", "label"), [(8, "k128"), (128, "k128"), (136, "k256"), (256, "k256")])
def test_keys_run_on_the_next_compiled_size(library_dir, key_dim, label):
    chunks = explain(tokens("mamba2", 1, 70, dims=(key_dim, 80), dtype=torch.float16))[-1]
    assert {label, "fp16"} <= set(chunks.split("_"))


@each_mixer
def test_no_chunk_s_state_takes_workspace(library_dir, mixer):
    def size(*shape):
        call = tokens(mixer, *shape, heads=(2, 8), dims=(128, 128), device="meta")
        return attngen.workspace_size(
            linear.mamba2 if mixer == "mamba2" else linear.delta_rule, **call, sm=90
        )

    assert size(128, 1) == 0
    assert size(1, 1 << 17) == size(1, 1 << 20) < 64 << 20


C_PROGRAM = """
#include <stdio.h>
#include "attngen/linear.h"

int main(void) {
  const attngen_tensor vectors = {NULL, ATTNGEN_BF16, 3, {500, 4, 128}, {512, 128, 1}};
  const attngen_tensor gates = {NULL, ATTNGEN_FP32, 2, {500, 4}, {4, 1}};
  attngen_linear_batch batch = {.size = sizeof batch,
                                .cu_seqlens = {NULL, ATTNGEN_INT32, 1, {3}, {1}},
                                .slots = {NULL, ATTNGEN_INT64, 1, {2}, {1}}};
  attngen_delta_rule_params params = {
      .size = sizeof params, .q = vectors, .k = vectors, .v = vectors, .out = vectors, .gate = gates,
      .beta = gates, .activated_gate = 1, .batch = &batch,
      .state = {NULL, ATTNGEN_FP32, 4, {9, 4, 128, 128}, {65536, 16384, 128, 1}}};
  const attngen_call call = {.size = sizeof call, .sm = 90};
  attngen_plan plan = {.size = sizeof plan};
  if (attngen_delta_rule_plan(&params, &call, &plan) != ATTNGEN_OK) return puts(attngen_last_error()), 1;
  for (int i = 0; i < plan.kernel_count; ++i) puts(plan.kernels[i]);
  params.state = (attngen_tensor){0};
  if (attngen_delta_rule_plan(&params, &call, &plan) != ATTNGEN_BAD_ARGUMENT) return 2;
  puts(attngen_last_error());
}
"""


def test_a_c_program_gets_the_same_plan(library_dir, manifest, tmp_path):
    library, program = (library_dir / manifest["library"]["path"]).resolve(), tmp_path / "plan"
    compiler = ["cc", "-std=c99", "-Wall", "-Werror", f"-I{library_dir / 'include'}", "-xc", "-", "-xnone"]
    subprocess.run(
        [*compiler, library, f"-Wl,-rpath,{library.parent}", "-o", program],
        input=C_PROGRAM,
        text=True,
        check=True,
    )
    *kernels, refusal = subprocess.run(
        [program], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert kernels == explain(tokens("gdn", 500, heads=(4, 4), dims=(128, 128)), cu_seqlens=ints([0, 1, 500]))
    assert refusal.startswith("slots needs state")
