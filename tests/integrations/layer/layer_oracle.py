"""Runs steps through an AttentionLayer, and judges them by dense attention over each whole sequence."""

import torch

import attngen
from attngen import reference
from attngen._core.formats import dequantize, quantize
from attngen._families.cache.reference.norm import rms_norm
from attngen._families.mla.reference.rows import decode_rows, encode_rows

PAGE_SIZE, PAGES_EACH, POSITIONS = 16, 12, 256


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def heads_layer(device, **changes):
    rope = attngen.rope.plain(64, POSITIONS, device=device)
    return attngen.AttentionLayer(**{"heads": 6, "kv_heads": 2, "head_dim": 64, "rope": rope} | changes)


def latent_layer(device, **changes):
    """DeepSeek's widths, with few heads."""
    weight = torch.randn(6 * 256, 512, generator=torch.Generator().manual_seed(1)) * 512**-0.5
    settings = {
        "heads": 6,
        "head_dim": 192,
        "latent_dim": 512,
        "up_projection": weight.bfloat16().to(device),
        "rope": attngen.rope.plain(64, POSITIONS, device=device),
        "rope_interleaved": True,
    }
    return attngen.AttentionLayer(**settings | changes)


def poisoned(pool):
    for tensor in pool.caches():
        tensor.view(torch.uint8).fill_(
            0xFF if tensor.dtype != torch.int8 else 0x7F
        )  # NaN, where there is one
    return pool


def dense(layer, qkv, new, dtype, *, positions=None, visible=None, fresh=0):
    """The output for the last `new` of a sequence's rows, computed in `dtype` but for the softmax.

    The last `fresh` rows of a latent layer are attended as they came, and not as the cache holds them.
    """
    numbers = torch.arange(len(qkv), device=qkv.device)
    positions = numbers if positions is None else positions
    if layer.latent_dim:
        q, k, v = _expanded(layer, qkv, positions, dtype, fresh)
    else:
        q, k, v = _heads(layer, qkv, positions, dtype)
    scores = torch.einsum("ihd,jhd->hij", q[-new:], k) * (layer.scale or layer.head_dim**-0.5)
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    p, j = numbers[-new:, None], numbers
    if layer.softcap:
        scores = layer.softcap * (scores / layer.softcap).tanh()
    if layer.alibi_slopes is not None:
        scores = scores - layer.alibi_slopes[:, None, None] * (p - j).abs()
    seen = (j <= p) | (not layer.causal)
    if layer.window:
        seen &= (j >= p - layer.window[0]) | (j < (layer.kept_tokens or 0))
    if layer.chunk_size:
        seen &= j // layer.chunk_size == p // layer.chunk_size
    scores = scores.masked_fill(~(seen if visible is None else seen & visible), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, new, 1)], -1)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1)[..., : len(k)].to(dtype), v)


def assert_right(out, compute):
    """At most twice as far from float64 as `compute` in bfloat16, plus the result's own rounding."""
    exact, plain = compute(torch.float64), compute(torch.bfloat16)
    bound = 2 * (plain - exact).abs().max() + exact.abs().max() * torch.finfo(torch.bfloat16).eps / 2
    torch.testing.assert_close(out.double(), exact, atol=float(bound), rtol=0)


def _rotated(layer, x, positions):
    if layer.rope is None:
        return x
    sections = layer.mrope_sections if positions.ndim == 2 else None
    options = {"rope_interleaved": layer.rope_interleaved, "mrope_sections": sections}
    return reference.rope.rotate(x, layer.rope, positions, **options)


def _heads(layer, qkv, positions, dtype):
    counts = layer.heads, layer.kv_heads, layer.kv_heads
    q, k, v = (x.unflatten(-1, (n, -1)) for x, n in zip(qkv.split(layer.qkv_widths, -1), counts, strict=True))

    def cached(x, scale):
        stored, block_scales = quantize(x, layer.kv_dtype or x.dtype, scale)
        real = dequantize(stored, scale, block_scales, torch.float64)
        return real.to(dtype).repeat_interleave(layer.heads // layer.kv_heads, 1)

    q, k = rms_norm(q, layer.norm_eps, layer.q_norm_weight), rms_norm(k, layer.norm_eps, layer.k_norm_weight)
    v = rms_norm(v, layer.norm_eps) if layer.norm_v else v
    q, k = _rotated(layer, q, positions), _rotated(layer, k, positions)
    return q.to(dtype), cached(k, layer.k_scale), cached(v, layer.v_scale)


def _expanded(layer, qkv, positions, dtype, fresh):
    q, latent, k_pe = qkv.split(layer.qkv_widths, -1)
    q, plain = q.unflatten(-1, (layer.heads, -1)), layer.head_dim - k_pe.shape[-1]
    q = torch.cat([q[..., :plain], _rotated(layer, q[..., plain:], positions)], -1)
    rows = torch.cat([latent, _rotated(layer, k_pe[:, None], positions)[:, 0]], -1)
    cached = decode_rows(encode_rows(rows, layer.kv_dtype or rows.dtype, layer.k_scale), layer.k_scale, dtype)
    rows = torch.cat([cached[: len(rows) - fresh], rows[len(rows) - fresh :].to(dtype)])
    latent, k_pe = rows[:, None].expand(-1, layer.heads, -1).tensor_split([layer.latent_dim], -1)
    k = v = latent
    if layer.up_projection is not None:
        both = (latent[:, 0] @ layer.up_projection.to(dtype).T).unflatten(-1, (layer.heads, -1))
        k, v = both.tensor_split([plain], -1)
    return q.to(dtype), torch.cat([k, k_pe], -1), v


class Sequences:
    """Some sequences in shuffled pages of a poisoned pool. The same seed gives the same inputs."""

    def __init__(self, layer, device, count=4, *, pool=None, seed=0):
        self.layer, self.device, self.random = layer, device, torch.Generator().manual_seed(seed)
        self.pool = pool or poisoned(layer.new_pool(count * PAGES_EACH, PAGE_SIZE, device=device))
        pages = torch.randperm(count * PAGES_EACH, generator=self.random)
        self.page_table = pages.view(count, -1).int().to(device)
        self.rows = [self.random_rows(0) for _ in range(count)]

    def random_rows(self, count):
        return (
            torch.randn(count, sum(self.layer.qkv_widths), generator=self.random).bfloat16().to(self.device)
        )

    def extend(self, prompts, generating=(), tokens=1, **options):
        """Adds `prompts[sequence]` rows to some sequences and `tokens` to others. Gives qkv and the batch."""
        self.new = prompts | dict.fromkeys(generating, tokens)
        self.prompts, parts = prompts, [self.random_rows(count) for count in self.new.values()]
        for sequence, part in zip(self.new, parts, strict=True):
            self.rows[sequence] = torch.cat([self.rows[sequence], part])
        lengths = [len(self.rows[sequence]) for sequence in self.new]
        table = self.page_table[list(self.new)]
        batch = attngen.Batch.from_lengths(
            table, lengths, [*prompts.values()], generation_tokens=tokens, **options
        )
        return torch.cat(parts), batch

    def expected(self, dtype, absorbed=False):
        """For the last `extend`."""
        expands = self.layer._expands_prompts and not absorbed
        fresh = {sequence: count * expands for sequence, count in self.prompts.items()}
        outs = [
            dense(self.layer, self.rows[sequence], count, dtype, fresh=fresh.get(sequence, 0))
            for sequence, count in self.new.items()
            if count
        ]
        return torch.cat(outs)

    def step(self, *args, **options):
        qkv, batch = self.extend(*args, **options)
        before = qkv.clone()
        assert_right(self.layer(qkv, batch, self.pool), self.expected)
        assert torch.equal(qkv, before)

    def serve(self):
        """Prompts, chunks over a prefix beside generation, one token each, and chains of drafts."""
        self.step({0: 37, 1: 0, 2: 70})
        self.step({1: 5, 0: 33, 3: 16}, [2])
        self.step({}, [3, 2, 1, 0])
        self.step({2: 1}, [0, 3], 3)
