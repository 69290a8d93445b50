"""Runs the layer examples as a server would: prompts in chunks, drafts that may be rejected, and decodes."""

from typing import NamedTuple

import torch

PAGE_SIZE, MOST_DRAFTS = 64, 3


class Step(NamedTuple):
    """What all layers share. It is made on the device, so a CUDA graph may hold it."""

    cu_seqlens_q: torch.Tensor
    kv_lens: torch.Tensor
    sequences: torch.Tensor  # of each token
    positions: torch.Tensor

    @classmethod
    def of(cls, cu_seqlens_q, kv_lens, tokens):
        rows, ends = torch.arange(tokens, dtype=torch.int32, device=kv_lens.device), cu_seqlens_q[1:]
        sequences = torch.searchsorted(ends, rows, right=True, out_int32=True)
        return cls(cu_seqlens_q, kv_lens, sequences, (kv_lens - ends)[sequences] + rows)


def page_table(batch, rows, device):
    """A server would hand out pages as they are needed, and take back those behind the window."""
    return torch.randperm(batch * -(-rows // PAGE_SIZE), device=device).int().view(batch, -1)


def run(layer, sequences, plan):
    """Each step of `plan` gives every sequence's numbers of real new tokens, and of drafts to be rejected."""
    done, outputs, device = [0] * len(sequences), [[] for _ in sequences], sequences[0].device
    for step in plan:
        parts = [
            torch.cat([x[first : first + real], torch.randn_like(x[:rejected])])
            for x, first, (real, rejected) in zip(sequences, done, step, strict=True)
        ]
        counts = torch.tensor([0, *map(len, parts)], device=device)
        kv_lens = torch.tensor(done, device=device) + counts[1:]
        x = torch.cat(parts)
        found = layer(x, Step.of(counts.cumsum(0).int(), kv_lens.int(), len(x)))
        for i, (part, (real, _)) in enumerate(zip(found.split(counts[1:].tolist()), step, strict=True)):
            outputs[i].append(part[:real])
            done[i] += real
    return [torch.cat(parts) for parts in outputs]


def compare_with_one_pass(name, new_layer, hidden, prompt_lens, device):
    """`new_layer(batch, longest)` gives a layer with empty caches."""
    served = [[(n // 3, 0) for n in prompt_lens], [(n - n // 3, 0) for n in prompt_lens]]
    served += [[(1, 3), (4, 0)], [(2, 2), (1, 3)], [(1, 0), (1, 0)], [(1, 0), (0, 0)]]
    lengths = [sum(step[i][0] for step in served) for i in range(2)]
    sequences = [torch.randn(length, hidden, dtype=torch.bfloat16, device=device) for length in lengths]
    at_once, in_steps = (
        torch.cat(run(new_layer(2, max(lengths) + MOST_DRAFTS), sequences, plan)).float()
        for plan in ([[(length, 0) for length in lengths]], served)
    )
    # A score at the cut may round either way, and the token then attends other keys.
    differences = (in_steps - at_once).norm(dim=1) / at_once.norm(dim=1)
    agreeing = (differences < 2 * torch.finfo(torch.bfloat16).eps).float().mean()
    print(f"{name}: {agreeing:.2%} of the tokens agree with one pass, to within rounding")
    assert agreeing > 0.99
