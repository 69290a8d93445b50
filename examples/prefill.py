"""Attends over two prompts of different lengths, on a GPU if there is one, and checks the result."""

import torch

import attngen

device = "cuda" if torch.cuda.is_available() else "cpu"
heads, kv_heads, dim = 8, 2, 128
cu_seqlens = torch.tensor([0, 300, 377], dtype=torch.int32, device=device)  # prompts of 300 and 77 tokens

torch.manual_seed(0)
q, k, v = (torch.randn(377, n, dim, dtype=torch.bfloat16, device=device) for n in (heads, kv_heads, kv_heads))
options = {"causal": True, "cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens, "max_seqlen_q": 300}

out = attngen.attention(q, k, v, **options)

exact = attngen.reference.attention(q.double(), k.double(), v.double(), **options)
print(
    f"Output {list(out.shape)} on {device}; largest difference from float64: {(out - exact).abs().max():.4f}"
)
torch.testing.assert_close(out.double(), exact, atol=2e-2, rtol=1e-2)

if device == "cuda":
    print("Kernels:", *attngen.explain(attngen.attention, q, k, v, **options))
else:
    print("There is no GPU, so the PyTorch reference ran.")
    try:
        print("An H100 would run:", *attngen.explain(attngen.attention, q, k, v, sm=90, **options))
    except attngen.NoKernelError as error:
        print(error)
