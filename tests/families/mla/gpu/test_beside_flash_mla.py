"""vLLM's build of FlashMLA on DeepSeek-V4's caches, as `mla.append` and `compress_kv` write them."""

import importlib.util
import subprocess
import sys

import pytest
import torch

import attngen
from attngen import mla

PEER = "vllm_flashmla"
BATCH, TOKENS, HEADS, DIM, PAGE, ROW_BYTES = 3, 2, 64, 512, 64, 584


def empty_pool(pages):
    """Its pages are padded as in vLLM."""
    memory = torch.full((pages, -(-PAGE * ROW_BYTES // 576) * 576), 255, dtype=torch.uint8)
    return memory[:, : PAGE * ROW_BYTES].view(pages, PAGE, 1, ROW_BYTES)


def rows_of_many_sizes(*shape):
    sizes = torch.randint(-4, 2, (*shape, DIM // 64)).exp2().repeat_interleave(64, -1)
    return (torch.randn(*shape, DIM) * sizes).bfloat16()


def compare():
    peer = importlib.import_module(PEER)
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    window, pooled = empty_pool(4), empty_pool(6)
    mla.append(rows_of_many_sizes(4 * PAGE), None, window, slot_mapping=torch.randperm(4 * PAGE))
    lengths, table = torch.tensor([6 * PAGE]).int(), torch.randperm(6).int()[None]
    attngen.compress_kv(rows_of_many_sizes(1, 6 * PAGE), None, pooled, table, lengths, ratio=1)
    q, sinks = torch.randn(BATCH, TOKENS, HEADS, DIM).bfloat16(), torch.randn(HEADS)
    near, far = (torch.randint(-9, n * PAGE, (BATCH, TOKENS, 128)).clamp(min=-1).int() for n in (4, 6))

    options = {"scale": DIM**-0.5, "rope_dim": 0, "sinks": sinks, "extra_cache": pooled, "extra_indices": far}
    ours = mla.sparse(q, window, near, **options)
    second_pool = {"extra_k_cache": pooled, "extra_indices_in_kvcache": far}
    call = q, window, None, None, DIM, peer.get_mla_metadata()[0]
    theirs, _ = peer.flash_mla_with_kvcache(
        *call, is_fp8_kvcache=True, indices=near, attn_sink=sinks, **second_pool
    )
    # Each side rounds its weights and its result to bfloat16.
    errors = (ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)
    assert errors.max() < torch.finfo(torch.bfloat16).eps, errors.max()


def test_it_gives_our_results_on_the_caches_that_we_wrote(cuda):
    if torch.cuda.get_device_capability(cuda)[0] != 9 or importlib.util.find_spec(PEER) is None:
        pytest.skip(f"needs Hopper and {PEER}")
    # In one process with another build of FlashMLA, it refuses a second pool.
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]


if __name__ == "__main__":
    compare()
