"""compute-sanitizer finds no invalid access in the indexer's kernels, on tensors of exactly their size."""

import itertools

import torch

import attngen
from attngen import indexer


def test_no_invalid_access(memcheck):
    run_calls("fp8", None, 32, [1])  # a library without these kernels says so here
    memcheck(__file__, timeout=80)


def run_calls(format, backend, dim, lengths):
    """Inputs come from the CPU, as the sanitizer is slow to load PyTorch's own kernels."""
    batch, width = len(lengths), max(lengths) // 16 + 1
    kv_lens, ids = torch.tensor(lengths).int().cuda(), (torch.arange(batch) // 8).int().cuda()
    table = torch.arange(batch * width).int().view(batch, width).cuda()
    shared_pages = table.cpu()[torch.arange(batch) // 8].cuda()
    cache = indexer.new_cache(batch * width, 16, dim, format=format).cuda()
    indexer.append(torch.randn(batch, 3, dim).cuda(), cache, table, kv_lens)
    for next_n, indices in ((7, None), (1, ids)):
        q = indexer.quantize(torch.randn(batch, next_n, 33, dim).cuda(), format=format)
        weights = torch.randn(batch * next_n, 33).cuda()
        pages = table if indices is None else shared_pages
        indexer.paged_logits(q, cache, weights, pages, kv_lens, indices=indices, backend=backend)

    offsets = torch.tensor([0, *itertools.accumulate(lengths)]).int()
    keys = indexer.gather(cache, table, offsets.cuda(), sum(lengths), format=format)
    arguments = [part[:, 0] for part in q], keys, weights, offsets[:-1].cuda(), (offsets[1:] + 5).cuda()
    for max_keys in (None, 21):
        indexer.logits(*arguments, max_keys=max_keys, out_dtype=torch.bfloat16, backend=backend)


if __name__ == "__main__":
    for format, backend in itertools.product(("fp8", "fp4"), (None, "portable")):
        for dim, lengths in ((128, [0] * 32), (32, [1]), (96, [130, 0, 17, 1201])):
            run_calls(format, backend, dim, lengths)
    attngen.check()
