"""Steps in which sequences share their first pages, and the calls that the layers make for them."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch
from tests.integrations.layer.layer_oracle import PAGE_SIZE, assert_right, dense, ints, poisoned

import attngen
from attngen._layer import batch, heads, latent


@contextlib.contextmanager
def noted_calls():
    """Gives a list of "find", and of "shared" or "plain" for each attention call over the cache."""
    notes = []

    def noting(owner, name):
        function = getattr(owner, name)

        def call(*args, **options):
            is_plain = options.get("shared_prefixes") is None
            notes.append("find" if owner is batch else "plain" if is_plain else "shared")
            return function(*args, **options)

        return mock.patch.object(owner, name, call)

    with (
        noting(batch, "find_shared_prefixes"),
        noting(heads, "paged_attention"),
        noting(latent.mla, "decode"),
    ):
        yield notes


class Group:
    """Sequences that each generate a token after one prefix, in two layers of one pool."""

    def __init__(self, make, device, count=8, prefix=256, **settings):
        first = make(device, rope=attngen.rope.plain(64, prefix + 1, device=device), **settings)
        self.layers, pages = [replace(first, index=index) for index in (0, 1)], prefix // PAGE_SIZE
        self.pool = poisoned(first.new_pool(pages + count, PAGE_SIZE, layers=2, device=device))
        rows = torch.randn(prefix + count, sum(first.qkv_widths), generator=torch.Generator().manual_seed(0))
        self.prefix, self.qkv = rows.bfloat16().to(device).split([prefix, count])
        self.table = ints([[*range(pages), pages + own] for own in range(count)], device)
        self.lengths = [prefix + 1] * count
        for layer in self.layers:
            layer.preprocess(
                self.prefix, attngen.Batch.from_lengths(self.table[:1], [prefix], [prefix]), self.pool
            )

    def batch(self, *prompt_lens, **fields):
        return attngen.Batch.from_lengths(self.table, self.lengths, prompt_lens, **fields)

    def step(self, batch, **options):
        return [layer(self.qkv, batch, self.pool, **options) for layer in self.layers]

    def assert_right(self, outs):
        def expected(dtype):
            sequences = (torch.cat([self.prefix, row[None]]) for row in self.qkv[[0, -1]])
            return torch.cat([dense(self.layers[0], rows, 1, dtype) for rows in sequences])

        for out in outs:
            assert_right(out[[0, -1]], expected)
