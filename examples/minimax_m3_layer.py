"""A sparse attention layer of MiniMax-M3, with random weights, from hidden states to output.

It runs two sequences in one pass, and again in steps. On the CPU the layer is made smaller.
"""

from dataclasses import dataclass
from functools import partial

import torch
from serving_steps import PAGE_SIZE, compare_with_one_pass, page_table
from torch.nn.functional import linear, rms_norm

import attngen
from attngen import indexer

DIM, ROPE, EPS = 128, 64, 1e-6


@dataclass(frozen=True)
class Sizes:
    hidden: int = 6144
    heads: int = 64
    kv_heads: int = 4  # each has an index query
    block_size: int = 128
    topk: int = 16


class Layer:
    """`weights` have Transformers' names."""

    def __init__(self, sizes, weights, batch, longest):
        self.sizes, self.weights, like = sizes, weights, weights["q_proj.weight"]
        self.norms = {
            name.removesuffix("_norm.weight"): 1 + x.float() for name, x in weights.items() if "norm" in name
        }
        self.rope = attngen.rope.plain(ROPE, longest, base=5e6, device=like.device)
        self.table = page_table(batch, longest, like.device)
        self.caches = like.new_empty(2, self.table.numel(), PAGE_SIZE, sizes.kv_heads, DIM)
        self.index_cache = like.new_empty(self.table.numel(), PAGE_SIZE, 1, DIM)

    def __call__(self, x, step):
        q, k, v = (self.heads(x, name) for name in "qkv")
        paged, ragged = (*self.caches, self.table, step.kv_lens), {"cu_seqlens_q": step.cu_seqlens_q}
        norms = {"norm_eps": EPS, "q_norm_weight": self.norms["q"], "k_norm_weight": self.norms["k"]}
        attngen.append_kv(k, v, *paged, q=q, rope=self.rope, **norms, **ragged)
        blocks = {"query_key_blocks": self.select(x, step), "key_block_size": self.sizes.block_size}
        heads = attngen.paged_attention(q, *paged, causal=True, max_seqlen_q=len(x), **blocks, **ragged)
        return linear(heads.flatten(1), self.weights["o_proj.weight"])

    def heads(self, x, name):
        return linear(x, self.weights[f"{name}_proj.weight"]).view(len(x), -1, DIM)

    def select(self, x, step):
        """The best blocks for each token and KV head, the token's own among them."""
        paged, ragged = (self.index_cache, self.table, step.kv_lens), {"cu_seqlens_q": step.cu_seqlens_q}
        norm = {"norm_eps": EPS, "norm_weight": self.norms["indexer.k"]}
        attngen.compress_kv(
            self.heads(x, "indexer.k")[:, 0], None, *paged, ratio=1, rope=self.rope, **norm, **ragged
        )
        q = rms_norm(self.heads(x, "indexer.q").float(), [DIM], self.norms["indexer.q"], EPS).to(x.dtype)
        q = attngen.rope.rotate(q, self.rope, step.positions)
        scores = indexer.block_maxima(q, *paged, block_size=self.sizes.block_size, last_blocks=1, **ragged)
        return indexer.topk(scores.flatten(0, 1), self.sizes.topk).view(len(x), self.sizes.kv_heads, -1)


def random_weights(sizes, dtype, device):
    heads = {
        "q": sizes.heads,
        "k": sizes.kv_heads,
        "v": sizes.kv_heads,
        "indexer.q": sizes.kv_heads,
        "indexer.k": 1,
    }
    shapes = {f"{name}_proj": (count * DIM, sizes.hidden) for name, count in heads.items()}
    shapes["o_proj"] = sizes.hidden, sizes.heads * DIM
    weights = {name: torch.randn(shape, device=device) * shape[1] ** -0.5 for name, shape in shapes.items()}
    weights |= {f"{name}_norm": torch.rand(DIM, device=device) - 0.5 for name in heads if name != "v"}
    return {f"{name}.weight": weight.to(dtype) for name, weight in weights.items()}


def main(sizes, prompt_lens, device):
    torch.manual_seed(0)
    new_layer = partial(Layer, sizes, random_weights(sizes, torch.bfloat16, device))
    compare_with_one_pass("MiniMax-M3", new_layer, sizes.hidden, prompt_lens, device)


if __name__ == "__main__":
    if torch.cuda.is_available():
        main(Sizes(), [2686, 700], "cuda")
    else:
        main(Sizes(hidden=128, heads=4, kv_heads=2, block_size=16, topk=3), [126, 20], "cpu")
