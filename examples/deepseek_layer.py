"""One attention layer of DeepSeek-V3.2, with random weights: index, select, and attend to the selection.

It runs two prompts, then decode steps, which on a GPU are one CUDA graph. Each is checked against the
reference. On the CPU the layer is made smaller.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.nn.functional import layer_norm, linear, rms_norm

import attngen
from attngen import indexer, reference

LATENT, ROPE, HEAD, VALUE, INDEX_DIM, PAGE_SIZE = 512, 64, 192, 128, 128, 64


@dataclass(frozen=True)
class Sizes:
    hidden: int = 7168
    q_rank: int = 1536
    heads: int = 128
    index_heads: int = 64
    topk: int = 2048


class Layer:
    def __init__(self, sizes, pages, device):
        def weight(rows, columns):
            return torch.randn(rows, columns, dtype=torch.bfloat16, device=device) * columns**-0.5

        self.sizes = sizes
        self.down = weight(sizes.q_rank + LATENT + ROPE + INDEX_DIM + sizes.index_heads, sizes.hidden)
        self.q_up = weight(sizes.heads * HEAD + sizes.index_heads * INDEX_DIM, sizes.q_rank)
        self.output = weight(sizes.hidden, sizes.heads * VALUE)
        self.hadamard = hadamard(INDEX_DIM).to(device, torch.bfloat16)
        yarn = {"factor": 40, "original_length": 4096, "mscale": 1, "mscale_all_dim": 1}
        self.rope = attngen.rope.yarn(ROPE, pages * PAGE_SIZE, device=device, **yarn)
        self.attention = attngen.AttentionLayer(
            heads=sizes.heads,
            head_dim=HEAD,
            latent_dim=LATENT,
            up_projection=weight(sizes.heads * (HEAD - ROPE + VALUE), LATENT),
            sparse=True,
            kv_dtype=torch.uint8,  # 656 bytes a token
            rope=self.rope,
            rope_interleaved=True,
            scale=HEAD**-0.5 * 1.3689**2,  # YaRN's 1 + 0.1 ln(40)
        )
        # The two caches share one page table, so a slot means the same token in both.
        self.pool = self.attention.new_pool(pages, PAGE_SIZE, device=device)
        self.index_cache = indexer.new_cache(pages, PAGE_SIZE, INDEX_DIM, device=device)

    def __call__(self, x, batch):
        """`batch` holds prompts alone, or generating sequences alone. Gives the output and what led to it."""
        sequences, positions = token_places(batch)
        qkv, index_q, index_k, weights = self.project(x, positions)
        select = self.select_for_prompts if batch.prompts else self.select_for_decode
        slots = select(batch, index_q, index_k, weights, sequences, positions)
        heads = self.attention(qkv, batch, self.pool, indices=slots)
        steps = {"qkv": qkv, "index_q": index_q, "weights": weights, "slots": slots, "heads": heads}
        return SimpleNamespace(out=linear(heads.flatten(1), self.output), **steps)

    def project(self, x, positions):
        sizes = self.sizes
        widths = [sizes.q_rank, LATENT, ROPE, INDEX_DIM, sizes.index_heads]
        low_q, latent, k_pe, index_k, weights = linear(x, self.down).split(widths, dim=-1)
        q, index_q = linear(rms_norm(low_q, [sizes.q_rank]), self.q_up).tensor_split(
            [sizes.heads * HEAD], dim=-1
        )
        qkv = torch.cat([q, rms_norm(latent, [LATENT]), k_pe], dim=-1)

        # The indexer's key is rotated as one more head. The Hadamard matrix spreads outliers before FP8.
        both = torch.cat([index_q, layer_norm(index_k, [INDEX_DIM])], dim=-1).unflatten(-1, (-1, INDEX_DIM))
        both = attngen.rope.rotate(both, self.rope, positions) @ self.hadamard
        weights = weights.float() * (sizes.index_heads * INDEX_DIM) ** -0.5
        return qkv, indexer.quantize(both[:, :-1]), both[:, -1], weights

    def select_for_prompts(self, batch, q, k, weights, sequences, positions):
        table, lengths = batch.page_table, batch.kv_lens
        indexer.append(k, self.index_cache, table, lengths, cu_seqlens_q=batch.cu_seqlens_q)
        offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        keys = indexer.gather(self.index_cache, table, offsets, table.numel() * PAGE_SIZE)
        starts = offsets[sequences]
        paging = {"page_table": table, "page_size": PAGE_SIZE, "sequences": sequences}
        return indexer.select(q, keys, weights, starts, starts + positions + 1, self.sizes.topk, **paging)

    def select_for_decode(self, batch, q, k, weights, *_):
        table, lengths = batch.page_table, batch.kv_lens
        indexer.append(k[:, None], self.index_cache, table, lengths)
        q = tuple(part[:, None] for part in q)
        return indexer.paged_select(q, self.index_cache, weights, table, lengths, self.sizes.topk, slots=True)


def hadamard(size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix * size**-0.5


def token_places(batch):
    """Each token's sequence, and its position there."""
    rows = torch.arange(batch.tokens, dtype=torch.int32, device=batch.kv_lens.device)
    if not batch.prompts:
        return rows, batch.kv_lens - 1
    ends = batch.cu_seqlens_q[1:]
    sequences = torch.searchsorted(ends, rows, right=True, out_int32=True)
    return sequences, (batch.kv_lens - ends)[sequences] + rows


def check(layer, batch, found, name):
    """Repeats the selection and the attention of up to 16 tokens with the reference."""
    rows = torch.linspace(0, batch.tokens - 1, min(batch.tokens, 16), device=found.out.device).long()
    sequences, positions = (values[rows] for values in token_places(batch))
    index_q, slots = tuple(part[rows, None] for part in found.index_q), found.slots[rows]
    keys = layer.index_cache, found.weights[rows], batch.page_table[sequences], positions + 1
    expected = reference.indexer.paged_select(index_q, *keys, layer.sizes.topk, slots=True)
    agreement = min(torch.isin(a[a >= 0], b).float().mean() for a, b in zip(expected, slots, strict=True))
    assert torch.equal(slots < 0, expected < 0) and agreement > 0.99  # scores at the cut may round either way

    q = found.qkv[rows, : layer.sizes.heads * HEAD].unflatten(-1, (-1, HEAD)).double()
    q_pe = reference.rope.rotate(q[..., -ROPE:], layer.rope, positions, rope_interleaved=True)
    up = layer.attention.up_projection.double().view(layer.sizes.heads, -1, LATENT)
    q = torch.cat([torch.einsum("thd,hdc->thc", q[..., :-ROPE], up[:, :-VALUE]), q_pe], dim=-1)
    latents = reference.mla.sparse(q, layer.pool.caches(0)[0][0], slots, scale=layer.attention.scale)
    exact = torch.einsum("thc,hdc->thd", latents, up[:, -VALUE:])
    error = ((found.heads[rows] - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max()
    print(f"{name}: {agreement:.2%} of the reference's selection, relative error {error:.4f}")
    assert error < 2 * torch.finfo(torch.bfloat16).eps


def main(sizes, prompt_lens, device, steps=4):
    torch.manual_seed(0)
    pages_each = -(-(max(prompt_lens) + steps) // PAGE_SIZE)
    page_table = torch.randperm(len(prompt_lens) * pages_each, device=device).int().view(-1, pages_each)
    layer = Layer(sizes, page_table.numel(), device)

    def hidden_states(tokens):
        return torch.randn(tokens, sizes.hidden, dtype=torch.bfloat16, device=device)

    prompts = attngen.Batch.from_lengths(page_table, prompt_lens, prompt_lens)
    check(layer, prompts, layer(hidden_states(prompts.tokens), prompts), f"Prompts of {prompt_lens}")

    # A graph reads its inputs and lengths from the same memory at each replay.
    batch, x = attngen.Batch(page_table, prompts.kv_lens.clone()), hidden_states(len(prompt_lens))
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = layer(x, batch)
    for _ in range(steps):
        x.copy_(hidden_states(len(x)))
        batch.kv_lens.add_(1)
        if device == "cuda":
            graph.replay()
        else:
            found = layer(x, batch)
        check(layer, batch, found, f"Lengths {batch.kv_lens.tolist()}")


if __name__ == "__main__":
    if torch.cuda.is_available():
        main(Sizes(), [3006, 700], "cuda")
    else:
        main(Sizes(hidden=256, q_rank=128, heads=4, index_heads=8, topk=32), [62, 20], "cpu")
