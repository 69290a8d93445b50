import torch


def leaves(device, batch, tokens, heads, kv_heads, dim, dtype=torch.bfloat16):
    shapes = ((batch, tokens, count, dim) for count in (heads, kv_heads, kv_heads))
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
