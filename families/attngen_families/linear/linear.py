"""Linear attention. Each request has a state S of [value_dim, key_dim] for each head, and for each token:

    S = S * diag(exp(g));  u = beta * (v - S k);  S = S + u k^T;  out = S q

Mamba-2 has u = beta * v. Head h takes q and k from key head h / (heads / key_heads).
"""

from typing import Annotated

from attngen_families.axes import Axis, Variant
from attngen_families.common import ALL_SMS, DTYPE, number
from attngen_families.dtypes import ACTIVATIONS, CPU_FP64, FP32, INDEX, INT32, REAL, like
from attngen_families.family import Backend, Choices, Family, Rule, Tiles
from attngen_families.linear.linear_batch import BATCH_RULES, TOKENS, LinearBatch
from attngen_families.operation import Operation
from attngen_families.parameters import (
    ELEMENT,
    POSITIVE,
    Flag,
    In,
    Int,
    Nested,
    Out,
    Real,
    Tensor,
    excludes,
    needs,
)

_WARPGROUP = 128


def _shared_bytes(fixed: Variant, stages: int, rows: int) -> int:
    """As in templates/linear/chunks/stage.cuh, with room for barriers."""
    keys, square, vector = 64 * number(fixed, "key_dim") * 2, 64 * 64 * 2, 64 * 4
    stage = {
        "gdn": 2 * keys + 2 * square + 8 * vector,
        "kda": 3 * keys + 2 * square + 14 * vector,
        "mamba2": 2 * keys + square + 8 * vector,
    }[str(fixed["mixer"])]
    values = (1 if fixed["mixer"] == "kda" else stages) * rows // 64 * square
    return stages * stage + values + 512


def _hopper_resources(tuned: Tiles, fixed: Variant) -> Tiles:
    stages = tuned.get("key_stages", 2 if fixed["key_dim"] == 256 else 3)
    rows = tuned.get("rows", 64 if fixed["mixer"] == "mamba2" else 128)
    return {
        "rows": rows,
        "key_stages": stages,
        "threads": (2 if fixed["mixer"] == "mamba2" else 4) * _WARPGROUP,
        "shared_bytes": _shared_bytes(fixed, stages, rows),
        "blocks_per_sm": 1,
        "uses_tma": True,
    }


def _hopper_choices(_: Tiles, fixed: Variant) -> Choices:
    """Mamba-2 has one warpgroup to carry rows, and Gated DeltaNet's inverters would spill beside one."""
    rows = {"gdn": (128,), "kda": (64, 128), "mamba2": (64,)}[str(fixed["mixer"])]
    return {"rows": rows, "key_stages": (2, 3, 4)}


def _portable_resources(tuned: Tiles, fixed: Variant) -> Tiles:
    return {
        "rows": 64,
        "key_stages": 1,
        "threads": _WARPGROUP,
        "shared_bytes": _shared_bytes(fixed, stages=1, rows=64),
        "blocks_per_sm": tuned.get("blocks_per_sm", 2),
        "uses_tma": False,
    }


FAMILY = Family(
    name="linear",
    template="linear/chunks/kernel.cu.j2",
    needs=("linear_step",),
    tile_struct={"rows": "int", "uses_tma": "bool"},
    axes=(
        DTYPE,
        Axis(
            "mixer",
            ("gdn", "kda", "mamba2"),
            compiled=True,
            cpp_type="Mixer",
            label="{value}",
            aliases={"gated_deltanet": "gdn", "gated_delta_rule": "gdn", "mamba_2": "mamba2"},
        ),
        Axis("key_dim", (128, 256), default=(128,), compiled=True, label="k{value}"),
    ),
    rules=(Rule("only Mamba-2 has keys of over 128 channels", {"mixer": ["gdn", "kda"], "key_dim": [256]}),),
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            derive=_hopper_resources,
            tile_fields=("rows", "key_stages"),
            tile_choices=_hopper_choices,
        ),
        Backend(
            "portable",
            sms=ALL_SMS,
            derive=_portable_resources,
            tile_fields=("blocks_per_sm",),
            tile_choices=lambda *_: {"blocks_per_sm": (1, 2, 3, 4)},
        ),
    ),
)

_STATE = "heads value_dim key_dim"
_State = Annotated[Tensor | None, Out(f"pool {_STATE}", REAL, "updated in place", aligned=16)]
_InitialState = Annotated[Tensor | None, In(f"initial_pool {_STATE}", REAL, aligned=16)]
_Batch = Annotated[LinearBatch | None, Nested()]
_LOG = Out(
    "pool heads capacity ~2*key_dim+value_dim",
    FP32 + CPU_FP64,
    "the tokens that state does not hold yet",
    aligned=16,
    label="replay.log",
)
_COUNTS = Out("pool heads 2", INT32, "how many those are", aligned=ELEMENT, label="replay.counts")
_BatchInvariant = Annotated[bool, Flag("a request's bits do not depend on the rest of the batch")]

_STATE_RULES = (
    *BATCH_RULES,
    *needs("accepted", "draft_slots", "replay_log", what="draft_slots or replay"),
    *needs("replay_log", "replay_counts"),
    *needs("replay_counts", "replay_log"),
    *needs("replay_log", "state"),
    *needs("replay_log", "accepted"),
    *excludes("replay_log", "draft_slots"),
)


class DeltaRule(Operation, name="delta_rule"):
    """Gated DeltaNet, with a gate for each head, or Kimi Delta Attention, with one for each key channel.

    With x = gate + dt_bias and A = exp(a_log), g is -A * softplus(x), or lower_bound * sigmoid(A * x). The
    beta of the rule is sigmoid(beta). q and k are divided by sqrt(sum of their squares + 1e-6).
    """

    q: Annotated[Tensor, In("... key_heads key_dim", ACTIVATIONS, aligned=16)]
    k: Annotated[Tensor, In("... key_heads key_dim", like("q"), aligned=16)]
    v: Annotated[Tensor, In("... heads value_dim", like("q"), aligned=16)]
    gate: Annotated[Tensor, In(("... heads", "... heads key_dim"), like("q") + FP32)]
    beta: Annotated[Tensor, In("... heads", like("q") + FP32)]
    a_log: Annotated[Tensor | None, In("heads", REAL)] = None
    dt_bias: Annotated[Tensor | None, In(("heads", "heads key_dim"), REAL, "as a token's gates")] = None
    out: Annotated[Tensor, Out("... heads value_dim", like("q"), aligned=16)]

    state: _State = None
    initial_state: _InitialState = None
    batch: _Batch = None
    replay_log: Annotated[Tensor | None, _LOG] = None
    replay_counts: Annotated[Tensor | None, _COUNTS] = None
    batch_invariant: _BatchInvariant = False

    scale: Annotated[
        float | None, Real("of q; by default key_dim ** -0.5", least=POSITIVE, zero_is_default=True)
    ] = None
    lower_bound: Annotated[float | None, Real("negative; picks the bounded gate", zero_is_default=True)] = (
        None
    )
    doubles_beta: Annotated[bool, Flag("the beta of the rule is 2 * sigmoid(beta)")] = False
    activated_gate: Annotated[bool, Flag("gate is g itself")] = False
    activated_beta: Annotated[bool, Flag("beta is that of the rule")] = False
    skips_norm: Annotated[bool, Flag("q and k are taken as they are")] = False

    groups = TOKENS
    checked_first = ("q", "cu_seqlens")
    writes_caches = True
    rules = (
        *needs("gate", "a_log", "activated_gate"),
        *excludes("activated_gate", "a_log", "dt_bias", "lower_bound"),
        *excludes("activated_beta", "doubles_beta"),
        *_STATE_RULES,
    )


class Mamba2(Operation, name="mamba2"):
    """q, k and v are c, b and x. With step = softplus(dt + dt_bias), g is a * step and beta is step."""

    x: Annotated[Tensor, In("... heads value_dim", ACTIVATIONS, aligned=16)]
    dt: Annotated[Tensor, In("... heads", like("x") + FP32)]
    a: Annotated[Tensor, In("heads", REAL, "negative")]
    b: Annotated[Tensor, In("... key_heads key_dim", like("x"), aligned=16)]
    c: Annotated[Tensor, In("... key_heads key_dim", like("x"), aligned=16)]
    d: Annotated[Tensor | None, In(("heads", "heads value_dim"), REAL, "adds d * x to out")] = None
    dt_bias: Annotated[Tensor | None, In("heads", REAL)] = None
    out: Annotated[Tensor, Out("... heads value_dim", like("x"), aligned=16)]

    state: _State = None
    initial_state: _InitialState = None
    batch: _Batch = None
    replay_log: Annotated[Tensor | None, _LOG] = None
    replay_counts: Annotated[Tensor | None, _COUNTS] = None
    batch_invariant: _BatchInvariant = False

    skips_softplus: Annotated[bool, Flag("step is dt + dt_bias")] = False
    clamps_dt: Annotated[bool, Flag("step is kept from dt_least to dt_most", label="dt_limit")] = False
    dt_least: Annotated[float | None, Real(label="dt_limit[0]")] = None
    dt_most: Annotated[float | None, Real(label="dt_limit[1]")] = None

    groups = TOKENS
    checked_first = ("x", "cu_seqlens")
    writes_caches = True
    rules = (*needs("dt_least dt_most", "clamps_dt"), *_STATE_RULES)


class SettleReplay(Operation, name="settle_replay"):
    """Brings states up to date with the accepted tokens of their logs, and empties those."""

    state: Annotated[Tensor, Out(f"pool {_STATE}", REAL, aligned=16)]
    replay_log: Annotated[Tensor, _LOG]
    replay_counts: Annotated[Tensor, _COUNTS]
    accepted: Annotated[Tensor, In("batch", INDEX, "of each request's last step")]
    slots: Annotated[Tensor | None, In("batch", INDEX, "by default, slot b for request b")] = None
    pad_slot: Annotated[int | None, Int("a slot that means padding, as -1 does", tells_none=True)] = None

    writes_caches = True
