"""PyTorch's compiler takes over a second to import, which a program that compiles nothing must not pay."""

import subprocess
import sys

EAGER_PROGRAM = """
import sys, torch, attngen
from attngen.compat.flash_attn_interface import flash_attn_with_kvcache

q, k, v = (torch.ones(1, 1, 2, 64, dtype=torch.bfloat16) for _ in range(3))
k_cache, v_cache = (torch.zeros(1, 4, 2, 64, dtype=torch.bfloat16) for _ in range(2))
attngen.buffers.fill_batch(k_cache, torch.tensor([0]), 1.0)
flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=1)
assert "torch._dynamo" not in sys.modules
"""


def test_an_eager_program_does_not_import_the_compiler():
    subprocess.run([sys.executable, "-c", EAGER_PROGRAM], check=True)
