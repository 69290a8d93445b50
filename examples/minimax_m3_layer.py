"""A sparse attention layer of MiniMax-M3, with random weights, from hidden states to output.

It runs two sequences in one pass, and again in steps. On the CPU the layer is made smaller.
"""

from dataclasses import dataclass
from functools import partial

import torch
from serving_steps import PAGE_SIZE, compare_with_one_pass, page_table
from torch.nn.functional import linear

import attngen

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
        self.o_proj = weights["o_proj.weight"]
        projections = "q", "k", "v", "indexer.q", "indexer.k"
        self.qkv_proj = torch.cat([weights[f"{name}_proj.weight"] for name in projections])

        def norms(prefix):
            return {
                f"{name}_norm_weight": 1 + weights[f"{prefix}{name}_norm.weight"].float() for name in "qk"
            }

        device = self.o_proj.device
        self.attention = attngen.AttentionLayer(
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_dim=DIM,
            dtype=self.o_proj.dtype,
            norm_eps=EPS,
            rope=attngen.rope.plain(ROPE, longest, base=5e6, device=device),
            indexer=attngen.BlockIndexer(DIM, sizes.block_size, sizes.topk, **norms("indexer.")),
            **norms(""),
        )
        self.tables = {"page_table": page_table(batch, longest, device)}
        self.pool = self.attention.new_pool(self.tables["page_table"].numel(), PAGE_SIZE, device=device)

    def __call__(self, x, batch):
        heads = self.attention(linear(x, self.qkv_proj), batch, self.pool)
        return linear(heads.flatten(1), self.o_proj)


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
