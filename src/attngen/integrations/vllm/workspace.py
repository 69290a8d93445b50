"""Scratch memory, out of that which vLLM holds for each micro-batch and lends to one layer after another.

Its size is fixed once graphs are captured, and only what is reserved before the cache is made is counted.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.workspace import current_workspace_manager

from attngen.integrations._serving.planning import blank

Layout = tuple[tuple[int, ...], torch.dtype]


def reserve(*layouts: Layout) -> None:
    manager = current_workspace_manager()
    manager.get_simultaneous(*layouts)
    manager.reserve_ubatch_workspaces(lane=0)


def borrow(like: Tensor, *layouts: Layout) -> list[Tensor]:
    """Tensors that last until the next layer borrows. For a plan, they have no memory."""
    if like.is_meta:
        return [blank(*shape, dtype=dtype) for shape, dtype in layouts]
    tensors: list[Tensor] = current_workspace_manager().get_simultaneous(*layouts)
    return tensors


class Workspace:
    """That of one layer's kernels, and tensors that lie behind it."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int, *layouts: Layout) -> None:
        self.size = max(self.size, size, 1)  # vLLM cannot lend before it holds something
        reserve(((self.size,), torch.uint8), *layouts)

    def tensors(self, like: Tensor, *layouts: Layout) -> list[Tensor]:
        return borrow(like, ((self.size,), torch.uint8), *layouts)[1:]

    def run(self, operation: Callable[..., Any], q: Tensor, *args: Any, **options: Any) -> Any:
        (workspace,) = borrow(q, ((self.size,), torch.uint8))
        try:
            return operation(q, *args, workspace=workspace, **options)
        except ValueError as error:
            if not str(error).startswith("workspace must hold"):
                raise
        # The plans sample the batches. One that needs more than all of them must not stop the engine.
        return operation(q, *args, **options)
