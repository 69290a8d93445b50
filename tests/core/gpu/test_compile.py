"""Every operation under Inductor, and under torch's checker of operators."""

import torch
from tests.support import compiled_step

PAGES = 8192


def test_one_graph_serves_every_size_and_copies_no_cache(device):
    torch.compiler.reset()
    compiled = torch.compile(compiled_step.step, fullgraph=True, dynamic=True)
    compiled_step.check_one_graph(compiled, device, PAGES)
    if device.type == "cuda":
        arguments = compiled_step.arguments(3, 7, device, PAGES)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compiled(*arguments)
        assert torch.cuda.max_memory_allocated() - before < arguments[2].nbytes // 2


def test_the_operators_pass_torchs_own_checks(device, monkeypatch):
    compiled_step.check_operators(device, monkeypatch)
