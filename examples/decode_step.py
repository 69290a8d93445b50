"""Generation steps of one attention layer over an FP8 cache. On a GPU, one CUDA graph serves them all."""

import torch

import attngen

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, heads, kv_heads, dim = 3, 8, 2, 128
page_size, pages_per_request = 16, 4
torch.manual_seed(0)

cache_shape = (batch * pages_per_request, page_size, kv_heads, dim)
k_cache, v_cache = (torch.empty(cache_shape, dtype=torch.float8_e4m3fn, device=device) for _ in "kv")
page_table = torch.randperm(len(k_cache), dtype=torch.int32, device=device).view(batch, -1)
kv_lens = torch.zeros(batch, dtype=torch.int32, device=device)
cache = (k_cache, v_cache, page_table, kv_lens)
scales = {name: torch.tensor(0.02, device=device) for name in ("k_scale", "v_scale")}
rope = attngen.rope.plain(dim, page_size * pages_per_request, device=device)


def layer(qkv, **lengths):
    """Caches the tokens of a fused projection, and attends. kv_lens must already count them."""
    q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=-2)
    attngen.append_kv(k, v, *cache, q=q, rope=rope, **scales, **lengths)  # rotates q in place
    return attngen.paged_attention(q, *cache, causal=True, **scales, **lengths)


def projection(*tokens):
    return torch.randn(*tokens, heads + 2 * kv_heads, dim, dtype=torch.bfloat16, device=device)


# Prompts of 30, 5 and 14 tokens.
cu_seqlens = torch.tensor([0, 30, 35, 49], dtype=torch.int32, device=device)
kv_lens += cu_seqlens.diff()
layer(projection(49), cu_seqlens_q=cu_seqlens)

# A graph reads its inputs and lengths from the same memory at each replay.
qkv = projection(batch, 1)
if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(qkv)

for _ in range(4):
    qkv.copy_(projection(batch, 1))
    kv_lens += 1
    if device == "cuda":
        graph.replay()
    else:
        out = layer(qkv)
    exact = attngen.reference.paged_attention(qkv[:, :, :heads].double(), *cache, causal=True, **scales)
    print(f"Lengths {kv_lens.tolist()}: largest difference from float64 {(out - exact).abs().max():.4f}")
    torch.testing.assert_close(out.double(), exact, atol=2e-2, rtol=1e-2)
