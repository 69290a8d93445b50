"""The short convolution before a mixer."""

from typing import Any, Literal

from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.linear.reference import conv as reference
from attngen_families.linear.causal_conv import CausalConv

_CAUSAL_CONV = Operator(CausalConv, on_cpu=reference.run)


def _causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = "silu", **options: Any
) -> Tensor:
    given = reference.declared_arguments(x, weight, bias, activation, options)
    _CAUSAL_CONV.run(given, new=("out",) if options.get("out") is None else ())
    result: Tensor = given["out"]
    return result


@implemented_by(_causal_conv)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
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
    keeps_drafts: bool = False,
    accepted: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves each channel with its own few weights, for prompts, decode steps and drafts.

    Token t gets `silu(bias + weight[:, -1] * x[t] + weight[:, -2] * x[t - 1] + ...)`. The inputs before a
    request's first are its state. Tensors may have any strides. The options from `cu_seqlens` on that are
    not described here are those of `delta_rule`.

    Args:
        x: `[batch, tokens, channels]`, or `[tokens, channels]` with `cu_seqlens`, in fp16 or bf16.
        weight: `[channels, width]`, with a width from 2 to 4. It, `bias` and the states may each be float32,
            bf16 or fp16.
        bias: `[channels]`.
        activation: None leaves out the silu.
        state: `[slots, columns, channels]`. A slot's first `width - 1` columns are its request's last
            inputs, oldest first. Only drafts use more.
        keeps_drafts: The slot gets the last `width - 2` earlier inputs and then all of the new ones. So the
            state after token t starts at column t.
        accepted: `[batch]`: how many tokens of its last step a request goes on from. Without `draft_slots`
            it implies `keeps_drafts`, and the state is read from column `accepted - 1`. There 0 counts as 1,
            which is also right after a step that kept no drafts.
        out: Where to write the result. It cannot be `x`.

    Returns:
        `out`, shaped like `x`. A new one is contiguous.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
