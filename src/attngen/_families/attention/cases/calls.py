"""A case made ready to run, through the public function that suits its layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import attngen
from attngen._core.formats import FP8, NVFP4_BLOCK
from attngen._core.verifying.memory import Guarded
from attngen._families.attention.cases.case import DTYPES, PACKED, PAGED, Case
from attngen._families.attention.cases.inputs import Inputs
from attngen._families.attention.reference.problem import Problem


class Call:
    """Inputs may be changed in place, or through `options`, before it runs."""

    def __init__(self, case: Case, device: torch.device | str) -> None:
        self.case, self.device = case, torch.device(device)
        inputs = Inputs(case, self.device)
        self.q, self.k, self.v, self._fused = inputs.q, inputs.k, inputs.v, inputs.fused
        self.guarded = self._outputs()
        self.options: dict[str, Any] = inputs.options | {
            name: output.tensor for name, output in self.guarded.items()
        }

    def problem(self) -> Problem:
        """The same call, for the reference."""
        return Problem(self.q, self.k, self.v, **self.options)

    def run(self, **changes: Any) -> tuple[Tensor, Tensor | None]:
        """Returns the output, and the LSE or stats. It does not synchronise, so a graph can capture it."""
        for output in self.guarded.values():
            output.mark()
        if "skip_counts" in self.options:
            self.options["skip_counts"].zero_()
        operation, arguments, options = self.bind(**changes)
        result = operation(*arguments, **options)
        return result if isinstance(result, tuple) else (result, None)

    def run_guarded(self, **changes: Any) -> tuple[Tensor, Tensor | None]:
        """Runs with a workspace of exactly the advertised size, full of NaN."""
        size = self.workspace_size(**changes) if self.device.type == "cuda" else 0
        if size:
            self.guarded["workspace"] = Guarded((size,), torch.uint8, self.device)
            changes = {"workspace": self.guarded["workspace"].tensor} | changes
        return self.run(**changes)

    def explain(self, sm: int | None = None, **changes: Any) -> list[str]:
        operation, arguments, options = self.bind(**changes)
        return attngen.explain(operation, *arguments, sm=sm, **options)

    def workspace_size(self, sm: int | None = None, **changes: Any) -> int:
        operation, arguments, options = self.bind(**changes)
        return attngen.workspace_size(operation, *arguments, sm=sm, **options)

    def bind(self, **changes: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """The function, its positional arguments and its options."""
        case = self.case
        options = self.options | {"backend": case.backend} | changes
        if case.layout == PAGED:
            cache = self.k, self.v, options.pop("page_table"), options.pop("kv_lens")
            return attngen.paged_attention, (self.q, *cache), options
        if case.layout == PACKED:
            options.pop("cu_seqlens_k", None)
            options["cu_seqlens"] = options.pop("cu_seqlens_q", None)
            options["kv_heads"] = None if case.heads == case.kv_heads else case.kv_heads
            return attngen.attention_qkv, (self._fused,), options
        if self._fused is not None:
            return attngen.attention_kv, (self.q, self._fused), options
        return attngen.attention, (self.q, self.k, self.v), options

    def _outputs(self) -> dict[str, Guarded]:
        case, leading = self.case, self.q.shape[:-1]
        usual = torch.bfloat16 if case.is_8_bit else self.q.dtype
        dim_v, dtype = case.dim_v or case.dim, DTYPES.get(case.out_dtype, usual)
        width = dim_v // 2 if case.out_dtype == "nvfp4" else dim_v
        gaps = case.strided or width * dtype.itemsize % 16 != 0
        outputs = {"out": Guarded((*leading, width), dtype, self.device, gaps)}
        if case.out_dtype == "nvfp4":
            outputs["out_block_scales"] = Guarded((*leading, dim_v // NVFP4_BLOCK), FP8, self.device, gaps)
        return outputs
