"""DeepSeek-V4's three kinds of attention layer, with random weights, from hidden states to output.

Each runs two sequences in one pass, and again in steps. On the CPU the layers are made smaller.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from serving_steps import MOST_DRAFTS, PAGE_SIZE, compare_with_one_pass, page_table
from torch.nn.functional import linear, rms_norm

import attngen

ROW, ROPE, INDEX_DIM, EPS = 512, 64, 128, 1e-6


@dataclass(frozen=True)
class Sizes:
    ratio: int = 4  # 0 has only the window; 4 overlaps, and has an indexer
    hidden: int = 4096
    q_rank: int = 1024
    heads: int = 64
    window: int = 128
    index_heads: int = 64
    topk: int = 512
    o_groups: int = 8
    o_rank: int = 1024


class Layer:
    """`weights` have Transformers' names. In bfloat16 the caches are packed, with 584 bytes a row."""

    def __init__(self, sizes, weights, batch, longest):
        self.sizes, self.weights = sizes, weights
        dtype, device = weights["kv_proj.weight"].dtype, weights["sinks"].device
        self.tables, room, parts = {"page_table": page_table(batch, longest, device)}, {}, {}
        if sizes.ratio:
            own = self.compressor_weights("compressor.")
            parts["compressor"] = attngen.Compressor(sizes.ratio, sizes.ratio == 4, rewind=MOST_DRAFTS, **own)
            self.tables["compressed_page_table"] = table = page_table(
                batch, longest // sizes.ratio + 1, device
            )
            self.tables["state_slots"] = torch.arange(batch, dtype=torch.int32, device=device)
            room = {"compressed_pages": table.numel(), "sequences": batch}
        if sizes.ratio == 4:
            own = self.compressor_weights("compressor.indexer.")
            parts["indexer"] = attngen.RowIndexer(sizes.index_heads, INDEX_DIM, sizes.topk, **own)
        self.attention = attngen.AttentionLayer(
            heads=sizes.heads,
            head_dim=ROW,
            shared_kv=True,
            dtype=dtype,
            kv_dtype=torch.uint8 if dtype == torch.bfloat16 else dtype,
            norm_eps=EPS,
            k_norm_weight=weights["kv_norm.weight"],
            rope=attngen.rope.plain(ROPE, longest, base=160_000 if sizes.ratio else 10_000, device=device),
            rope_interleaved=True,
            window=(sizes.window - 1, 0),
            sinks=weights["sinks"],
            **parts,
        )
        self.pool = self.attention.new_pool(
            self.tables["page_table"].numel(), PAGE_SIZE, device=device, **room
        )

    def compressor_weights(self, prefix):
        norm_weight = self.weights[f"{prefix}kv_norm.weight"].float()
        return {"gate_bias": self.weights[f"{prefix}position_bias"], "norm_weight": norm_weight}

    def __call__(self, x, batch):
        sizes, weights = self.sizes, self.weights
        heads = self.attention(self.project(x), batch, self.pool)
        by_group = weights["o_a_proj.weight"].view(sizes.o_groups, sizes.o_rank, -1)
        low = torch.einsum("tgc,grc->tgr", heads.view(len(x), sizes.o_groups, -1), by_group)
        return linear(low.flatten(1), weights["o_b_proj.weight"])

    def project(self, x):
        """The columns that `qkv_widths` lists. The index weights lack a constant, which changes no choice."""
        weights, ratio, index = self.weights, self.sizes.ratio, "compressor.indexer."
        low_q = linear(x, weights["q_a_proj.weight"])
        low_q = rms_norm(low_q, low_q.shape[-1:], weights["q_a_norm.weight"], EPS)
        inputs = {"q_b": low_q, "kv": x}
        if ratio:
            inputs |= {"compressor.kv": x, "compressor.gate": x}
        if ratio == 4:
            inputs |= {f"{index}kv": x, f"{index}gate": x, f"{index}q_b": low_q, f"{index}scorer.weights": x}
        return torch.cat([linear(given, weights[f"{name}_proj.weight"]) for name, given in inputs.items()], 1)


def random_weights(sizes, dtype, device):
    hidden, grouped = sizes.hidden, sizes.o_groups * sizes.o_rank
    shapes = {
        "q_a_proj": (sizes.q_rank, hidden),
        "q_b_proj": (sizes.heads * ROW, sizes.q_rank),
        "kv_proj": (ROW, hidden),
        "o_a_proj": (grouped, sizes.heads * ROW // sizes.o_groups),
        "o_b_proj": (hidden, grouped),
        "compressor.indexer.q_b_proj": (sizes.index_heads * INDEX_DIM, sizes.q_rank),
        "compressor.indexer.scorer.weights_proj": (sizes.index_heads, hidden),
    }
    norms, wide = (
        {"q_a_norm": sizes.q_rank, "kv_norm": ROW},
        {"sinks": torch.randn(sizes.heads, device=device)},
    )
    for prefix, dim in (("compressor.", ROW), ("compressor.indexer.", INDEX_DIM)):
        width = 2 * dim if sizes.ratio == 4 else dim
        shapes |= {f"{prefix}{name}_proj": (width, hidden) for name in ("kv", "gate")}
        norms[f"{prefix}kv_norm"] = dim
        wide[f"{prefix}position_bias"] = torch.randn(sizes.ratio, width, device=device)
    narrow = {name: torch.randn(shape, device=device) * shape[1] ** -0.5 for name, shape in shapes.items()}
    narrow |= {name: torch.rand(size, device=device) + 0.5 for name, size in norms.items()}
    return wide | {f"{name}.weight": weight.to(dtype) for name, weight in narrow.items()}


def main(sizes, prompt_lens, device):
    torch.manual_seed(0)
    for own in (replace(sizes, ratio=ratio) for ratio in (0, 4, 128)):
        new_layer = partial(Layer, own, random_weights(own, torch.bfloat16, device))
        compare_with_one_pass(f"Ratio {own.ratio}", new_layer, sizes.hidden, prompt_lens, device)


if __name__ == "__main__":
    if torch.cuda.is_available():
        main(Sizes(), [2686, 700], "cuda")
    else:
        small = Sizes(hidden=128, q_rank=64, heads=2, window=16, index_heads=8, topk=8, o_groups=2, o_rank=32)
        main(small, [126, 20], "cpu")
