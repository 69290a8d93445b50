"""DeepSeek-V4's three kinds of attention layer, with random weights, from hidden states to output.

Each runs two sequences in one pass, and again in steps. On the CPU the layers are made smaller.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from serving_steps import MOST_DRAFTS, PAGE_SIZE, compare_with_one_pass, page_table
from torch.nn.functional import linear, rms_norm

import attngen
from attngen import indexer, mla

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


class Compressor:
    """Pools tokens into the rows of a cache. Until its group is complete, a token waits in the state."""

    def __init__(self, weights, prefix, cache, table, rope):
        self.weights = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        self.cache, self.table = cache, table
        (ratio, width), (dim,) = self.weights["position_bias"].shape, self.weights["kv_norm.weight"].shape
        ring, batch = ratio * width // dim - 1 + MOST_DRAFTS, len(table)
        self.options = {
            "ratio": ratio,
            "overlap": width > dim,
            "gate_bias": self.weights["position_bias"],
            "state": torch.empty(batch, ring, 1, 2 * width, device=cache.device),
            "state_page_table": torch.arange(batch, dtype=torch.int32, device=cache.device)[:, None],
            "rewind": MOST_DRAFTS,
            "norm_eps": EPS,
            "norm_weight": self.weights["kv_norm.weight"].float(),
            "rope": rope,
            "rope_interleaved": True,
            "rope_start": dim - ROPE,
        }

    def __call__(self, x, step):
        values, gates = (linear(x, self.weights[f"{name}_proj.weight"]) for name in ("kv", "gate"))
        paging = self.cache, self.table, step.kv_lens
        attngen.compress_kv(values, gates, *paging, cu_seqlens_q=step.cu_seqlens_q, **self.options)


class Layer:
    """`weights` have Transformers' names. In bfloat16 the caches are packed, with 584 bytes a row."""

    def __init__(self, sizes, weights, batch, longest):
        self.sizes, self.weights = sizes, weights
        dtype, device = weights["kv_proj.weight"].dtype, weights["sinks"].device
        self.rope = attngen.rope.plain(ROPE, longest, base=160_000 if sizes.ratio else 10_000, device=device)

        def new_cache(table):
            row, stored = (584, torch.uint8) if dtype == torch.bfloat16 else (ROW, dtype)
            return torch.empty(table.numel(), PAGE_SIZE, 1, row, dtype=stored, device=device)

        self.table = page_table(batch, longest, device)
        self.cache = new_cache(self.table)
        if sizes.ratio:
            table = page_table(batch, longest // sizes.ratio + 1, device)
            self.compressor = Compressor(weights, "compressor.", new_cache(table), table, self.rope)
        if sizes.ratio == 4:  # with the same page table, a slot means the same group in both caches
            keys = indexer.new_cache(table.numel(), PAGE_SIZE, INDEX_DIM, device=device)
            self.index_compressor = Compressor(weights, "compressor.indexer.", keys, table, self.rope)

    def __call__(self, x, step):
        sizes, weights = self.sizes, self.weights
        low_q = self.normed(linear(x, weights["q_a_proj.weight"]), "q_a_norm.weight")
        q = self.normed(linear(low_q, weights["q_b_proj.weight"]).view(len(x), sizes.heads, ROW))
        kv = self.normed(linear(x, weights["kv_proj.weight"]), "kv_norm.weight")
        rotation = {"rope": self.rope, "rope_interleaved": True, "q_pe": q[..., -ROPE:]}
        paging = self.cache, self.table, step.kv_lens
        mla.append(kv[:, :-ROPE], kv[:, -ROPE:], *paging, cu_seqlens_q=step.cu_seqlens_q, **rotation)

        ends = step.positions + 1
        heads = mla.sparse(
            q,
            self.cache,
            mla.Ranges(self.table, torch.stack([ends - sizes.window, ends], -1), sizes.window),
            scale=ROW**-0.5,
            rope_dim=0,
            sinks=weights["sinks"],
            sequences=step.sequences,
            inverse_rope=self.rope,
            positions=step.positions,
            **self.compressed_rows(x, low_q, step),
        )
        by_group = weights["o_a_proj.weight"].view(sizes.o_groups, sizes.o_rank, -1)
        low = torch.einsum("tgc,grc->tgr", heads.view(len(x), sizes.o_groups, -1), by_group)
        return linear(low.flatten(1), weights["o_b_proj.weight"])

    def normed(self, x, weight=None):
        return rms_norm(x, x.shape[-1:], self.weights.get(weight), EPS)

    def compressed_rows(self, x, low_q, step):
        """A token sees the groups that are complete: all of them, or the indexer's choice."""
        if not self.sizes.ratio:
            return {}
        self.compressor(x, step)
        table, complete = self.compressor.table, (step.positions + 1) // self.sizes.ratio
        if self.sizes.ratio == 4:
            chosen = self.select(x, low_q, step, complete)
        else:
            bounds = torch.stack([torch.zeros_like(complete), complete], -1)
            chosen = mla.Ranges(table, bounds, table.shape[1] * PAGE_SIZE)
        return {"extra_cache": self.compressor.cache, "extra_indices": chosen}

    def select(self, x, low_q, step, complete):
        """Each token is a sequence of its own here. For long prompts, `indexer.select` is faster."""
        keys, heads = self.index_compressor, self.sizes.index_heads
        keys(x, step)
        q = linear(low_q, keys.weights["q_b_proj.weight"]).view(len(x), heads, INDEX_DIM)
        q[..., -ROPE:] = attngen.rope.rotate(q[..., -ROPE:], self.rope, step.positions, rope_interleaved=True)
        weights = linear(x, keys.weights["scorer.weights_proj.weight"]).float() * (heads * INDEX_DIM) ** -0.5
        paging = keys.table[step.sequences], complete
        return indexer.paged_select(
            indexer.quantize(q[:, None]), keys.cache, weights, *paging, self.sizes.topk, slots=True
        )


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
