"""The mixers of linear attention: the delta rule, and Mamba-2."""

from typing import Any, Literal

from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.linear.reference import mixers as reference
from attngen._families.linear.reference.calls import delta_rule_call, mamba2_call
from attngen._families.linear.replay import Replay
from attngen_families.linear.linear import DeltaRule, Mamba2

_DELTA_RULE = Operator(DeltaRule, on_cpu=reference.run_delta_rule)
_MAMBA2 = Operator(Mamba2, on_cpu=reference.run_mamba2)


def _run(operator: Operator, given: Arguments, options: dict[str, Any]) -> Tensor:
    workspace, backend = given.pop("workspace", None), given.pop("backend", None)
    operator.run(given, workspace, backend, ("out",) if options.get("out") is None else ())
    result: Tensor = given["out"]
    return result


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return _run(_DELTA_RULE, delta_rule_call(q, k, v, gate, beta, a_log, dt_bias, options), options)


def _mamba2(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return _run(_MAMBA2, mamba2_call(x, dt, a, b, c, d, dt_bias, options), options)


@implemented_by(_delta_rule)
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    scale: float | None = None,
    lower_bound: float | None = None,
    doubles_beta: bool = False,
    activated_gate: bool = False,
    activated_beta: bool = False,
    skips_norm: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_lens: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    initial_state: Tensor | None = None,
    read_slots: Tensor | None = None,
    has_initial_state: Tensor | bool | None = None,
    pad_slot: int | None = None,
    checkpoint_slots: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    draft_slots: Tensor | None = None,
    parents: Tensor | None = None,
    replay: Replay | None = None,
    accepted: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Literal["hopper", "portable"] | None = None,
) -> Tensor:
    """Gated DeltaNet or Kimi Delta Attention, for prompts, decode steps and drafts.

    For each token, `S = S * exp(g)`, `S += beta * outer(v - S @ k, k)`, and the result is `S @ q`. Below,
    `...` is `batch, tokens`, or `tokens` with `cu_seqlens`. Indices are int32 or int64.

    Args:
        q: `[..., key_heads, key_dim]`, fp16 or bf16.
        k: Like `q`.
        v: `[..., heads, value_dim]`. `heads` is a multiple of `key_heads`.
        gate: `[..., heads]` for Gated DeltaNet, or `[..., heads, key_dim]` for Kimi Delta Attention. With
            `x = gate + dt_bias`, g is `-exp(a_log) * softplus(x)`. It may be float32, as may `beta`.
        beta: `[..., heads]`, before its sigmoid.
        a_log: `[heads]`. Needed unless `activated_gate` is set.
        dt_bias: `[heads]` or `[heads, key_dim]`, as `gate` has it.
        scale: Multiplies `q`. By default `key_dim ** -0.5`.
        lower_bound: Makes g `lower_bound * sigmoid(exp(a_log) * x)`.
        doubles_beta: Doubles the sigmoid of `beta`.
        activated_gate: `gate` is g itself, the logarithm of the decay.
        activated_beta: `beta` gets no sigmoid.
        skips_norm: `q` and `k` are not divided by their lengths.
        cu_seqlens: `[batch + 1]`, the offsets of ragged requests.
        seq_lens: `[batch]`: how many of a request's tokens are real. The others' results are 0.
        state: `[slots, heads, value_dim, key_dim]`, in float32, bf16 or fp16. Each request starts from its
            slot, and leaves its last state there. Without any, it starts from zeros.
        slots: `[batch]`. By default request b has slot b. A slot of -1 reads as zeros and is not written.
        initial_state: A second pool, which is read in place of `state`, at slot b or `read_slots`.
        read_slots: `[batch]`: the slots to start from, if they differ from those written.
        has_initial_state: Bools `[batch]`, or one for all. A request without starts from zeros.
        pad_slot: A slot that means what -1 does, such as vLLM's 0.
        checkpoint_slots: `[batch, n]`: further slots, for states from within a request, or -1.
        checkpoint_offsets: `[batch, n]`: after how many of this call's tokens each is taken. They ascend.
        draft_slots: `[batch, n]`, in place of `slots`. Column t gets the state after token t.
        parents: `[batch, n]`, for trees of drafts: the earlier token that each but the first follows.
        replay: Logs the tokens in place of adding them to the state, so that drafts need no slots.
        accepted: `[batch]`: how many tokens of its last step a request goes on from. With `draft_slots` it
            starts from column `accepted - 1`. With `replay`, 0 says that the last step had no `replay`.
        batch_invariant: Makes a request's bits independent of the rest of the batch.
        out: Where to write the result.
        workspace: Scratch memory. By default torch's allocator lends it.
        backend: Insist on one back end.

    Returns:
        `out`, shaped like `v`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """


@implemented_by(_mamba2)
def mamba2(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    skips_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    cu_seqlens: Tensor | None = None,
    seq_lens: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    initial_state: Tensor | None = None,
    read_slots: Tensor | None = None,
    has_initial_state: Tensor | bool | None = None,
    pad_slot: int | None = None,
    checkpoint_slots: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    draft_slots: Tensor | None = None,
    parents: Tensor | None = None,
    replay: Replay | None = None,
    accepted: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Literal["hopper", "portable"] | None = None,
) -> Tensor:
    """Mamba-2, for prompts, decode steps and drafts.

    For each token, with `step = softplus(dt + dt_bias)`, `S = S * exp(a * step) + step * outer(x, b)`, and
    the result is `S @ c + d * x`. The options from `cu_seqlens` on are those of `delta_rule`.

    Args:
        x: `[..., heads, value_dim]`, fp16 or bf16.
        dt: `[..., heads]`, like `x` or float32.
        a: `[heads]`, negative: models hold it as `-exp(A_log)`.
        b: `[..., key_heads, key_dim]`. Models call those sizes groups and the state size.
        c: Like `b`.
        d: `[heads]` or `[heads, value_dim]`.
        dt_bias: `[heads]`.
        skips_softplus: `step` is `dt + dt_bias`.
        dt_limit: The least and the most that `step` may be.

    Returns:
        `out`, shaped like `x`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
