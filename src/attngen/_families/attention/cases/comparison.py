"""Judges a result: against float64, it may be at most twice as far off as plain PyTorch.

Plain PyTorch holds K, V, the scores, the weights and the output in q's dtype, and takes the softmax in
float32. On top of twice its largest error, a value is allowed its own rounding and nothing else.

With 8-bit queries that dtype is the output's, or on Hopper bfloat16, as its FP8 sums are shorter than those
of float16. Hopper's kernels also round weights to e4m3, which has an allowance of its own and a limit on the
whole result. Skip-softmax may drop what lies under its threshold.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from attngen._core.formats import FP8, NVFP4_BLOCK, dequantize, e2m1_codes, e2m1_values, quantize_fp8
from attngen._core.verifying.memory import MARKER, guard_faults
from attngen._core.verifying.verdicts import Mismatch
from attngen._families.attention.cases.approximations import Allowance, allowance
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.reference.evaluate import Evaluation, evaluate
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sequences import owned_rows, query_spans

# A sequence is held to the baseline's error on that sequence alone, as short ones have far larger errors than
# long ones. With fewer rows that see a key, that error is a matter of luck, and the whole batch's applies.
_FEWEST_ROWS = 16
FP8_BOUND = 0.05  # on the norm of the error, over that of the result
_FEWEST_VALUES = 1000  # for that to be no matter of luck
_MOST_RUNS = 6  # shown in a list of indices


def verify(call: Call) -> tuple[Tensor, Tensor | None]:
    """Runs the call among guards and poison, and returns its results if they are right."""
    results = call.run_guarded()
    compare(call, *results)
    return results


def compare(call: Call, out: Tensor, softmax: Tensor | None = None) -> None:
    """Raises Mismatch unless these are right results of `call`, which wrote nowhere else."""
    faults = guard_faults(call.guarded)
    rounds_weights = call.case.is_8_bit and call.case.backend != "portable"
    faults += Comparison(call.problem().with_few_waits(), rounds_weights).faults(out, softmax)
    if faults:
        kernels = call.explain() if call.device.type == "cuda" else ["none, as this is the CPU path"]
        raise Mismatch("\n  ".join([repr(call.case), *faults, f"kernels: {', '.join(kernels)}"]))


class Comparison:
    def __init__(self, problem: Problem, rounds_weights: bool) -> None:
        self._problem, self._spans = problem, query_spans(problem)
        self._rows = owned_rows(self._spans)
        self._sequence_of_row = torch.repeat_interleave(self._spans.room).to(
            problem.q.device, non_blocking=True
        )
        self._exact, self._plain = (
            Evaluation(*(x[self._rows].double() for x in evaluate(problem.without_skipping(), dtype)))
            for dtype in (torch.float64, torch.bfloat16 if rounds_weights else problem.wide_dtype)
        )
        self._allowance = Allowance(*(x[self._rows] for x in allowance(problem, rounds_weights)))

    def faults(self, out: Tensor, softmax: Tensor | None) -> Iterator[str]:
        problem = self._problem
        if problem.cu_seqlens_q is not None and out is problem.out:
            written = (out.view(torch.uint8) != MARKER).flatten(1).any(1)
            written[self._rows] = False
            if written.any():
                yield f"rows {_runs(written.nonzero())} belong to no sequence, but were written"
        if problem.skip_counts is not None:
            total, skipped = problem.skip_counts.tolist()
            if not 0 <= skipped <= total - bool(self._exact.out.any()):
                yield f"skip_counts has {skipped} of {total} tiles skipped"
        if len(self._sequence_of_row):
            yield from self._output_faults(self._owned(out))
            if problem.return_softmax:
                assert softmax is not None
                yield from self._softmax_faults(self._owned(softmax))

    def _owned(self, result: Tensor) -> Tensor:
        return (result.flatten(0, 1) if self._problem.cu_seqlens_q is None else result)[self._rows]

    def _output_bound(self) -> Tensor:
        exact, spans = self._exact.out, self._spans
        by_row = (self._plain.out - exact).abs().amax((1, 2))
        by_sequence = by_row.new_zeros(len(spans.room)).scatter_reduce(
            0, self._sequence_of_row, by_row, "amax"
        )
        empty = (exact == 0).all(-1, keepdim=True)
        rows = torch.zeros_like(by_sequence).index_add(
            0, self._sequence_of_row, (~empty).sum((1, 2)).double()
        )
        few = rows < _FEWEST_ROWS
        baseline = torch.where(few, by_row.max(), by_sequence)[self._sequence_of_row, None, None]
        format_ = torch.finfo(self._problem.wide_dtype)
        bound = 2 * baseline + exact.abs().clamp(min=format_.tiny) * (format_.eps / 2) + self._allowance.out
        return bound.masked_fill(empty, 0)  # a row with no key is exactly 0

    def _output_faults(self, out: Tensor) -> Iterator[str]:
        problem, exact, bound = self._problem, self._exact.out, self._output_bound()
        low, high = exact - bound, exact + bound
        if out.dtype == problem.wide_dtype:
            yield from self._outside("out", out.double(), low, high)
            if (
                problem.has_8_bit_queries
                and not any(problem.skip_factors)
                and exact.count_nonzero() >= _FEWEST_VALUES
            ):
                error = float((out.double() - exact).norm() / exact.norm())
                if error > FP8_BOUND:
                    yield f"out is {error:.1%} off as a whole"
            return
        # Rounding is monotonic, so a quantised result lies between the quantised ends of the range.
        if problem.out_scale is not None:
            low, high = low / problem.out_scale, high / problem.out_scale
        if out.dtype == FP8:
            yield from self._outside(
                "FP8 out", out.double(), *(quantize_fp8(x).double() for x in (low, high))
            )
            return
        assert problem.out_block_scales is not None
        block_scales = self._owned(problem.out_block_scales).view(FP8)
        magnitudes = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
        ends = (
            quantize_fp8(torch.unflatten(x, -1, (-1, NVFP4_BLOCK)).amax(-1) / 6).double() for x in magnitudes
        )
        yield from self._outside("out_block_scales", block_scales.double(), *ends)
        steps = block_scales.double().repeat_interleave(NVFP4_BLOCK, dim=-1)
        ends = (e2m1_values(e2m1_codes(x / steps), torch.float64) * steps for x in (low, high))
        yield from self._outside("NVFP4 out", dequantize(out, None, block_scales, torch.float64), *ends)

    def _softmax_faults(self, softmax: Tensor) -> Iterator[str]:
        exact, plain, softmax = self._exact, self._plain, softmax.double()
        slack: Tensor | float = self._allowance.log_total
        if self._problem.return_softmax == "lse":
            figures = {"LSE": (softmax, exact.softmax("lse"), plain.softmax("lse"), slack)}
        else:
            figures = {
                "stats maximum": (softmax[..., 0], exact.maximum, plain.maximum, 0.0),
                "log of stats sum": (softmax[..., 1].log(), exact.total.log(), plain.total.log(), slack),
            }
        for name, (found, expected, baseline, allowed) in figures.items():
            empty = expected.isinf()
            rounding = expected.abs().clamp(min=1) * torch.finfo(torch.float32).eps
            largest = (baseline - expected).abs().masked_fill(empty, 0).max()
            bound = (2 * largest + rounding + allowed).masked_fill(empty, 0)
            yield from self._outside(
                name, *(x[..., None] for x in (found, expected - bound, expected + bound))
            )

    def _outside(self, name: str, found: Tensor, low: Tensor, high: Tensor) -> Iterator[str]:
        """Takes [rows, heads, channels], and describes the values that are not in [low, high]."""
        wrong = ~((low <= found) & (found <= high))
        if not wrong.any():
            return
        excess = torch.maximum(low - found, found - high).nan_to_num(torch.inf).masked_fill(~wrong, -1)
        worst = row, head, channel = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
        sequence = int(self._sequence_of_row[row])
        first_row = int(self._spans.starts[sequence]) - self._rows.start
        inside = wrong[first_row : first_row + int(self._spans.room[sequence])]
        rows, heads, channels = (_runs(indices) for indices in inside.nonzero().T)
        middle, half = float(low[worst] + high[worst]) / 2, float((high - low)[worst].nan_to_num(0)) / 2
        yield (
            f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong "
            f"({int(found.isnan().sum())} NaN or unwritten), "
            f"in sequences {_runs(self._sequence_of_row[wrong.flatten(1).any(1)])}. "
            f"Sequence {sequence}: rows {rows}; heads {heads}; channels {channels}. "
            f"Worst at [{row - first_row}, {head}, {channel}]: {float(found[worst]):.6g}, "
            f"not {middle:.6g} +- {half:.3g}"
        )


def _runs(indices: Tensor) -> str:
    """Such as "0-3,7"."""
    values = torch.unique(indices).tolist()
    groups = itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    runs = [[value for _, value in group] for _, group in groups]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(texts if len(texts) <= _MOST_RUNS else [*texts[: _MOST_RUNS - 1], "...", texts[-1]])
