"""Runs the layer examples as a server would: prompts in chunks, drafts that may be rejected, and decodes."""

import torch

import attngen

PAGE_SIZE, MOST_DRAFTS = 64, 3


def page_table(batch, rows, device):
    """A server would hand out pages as they are needed, and take back those behind the window."""
    return torch.randperm(batch * -(-rows // PAGE_SIZE), device=device).int().view(batch, -1)


def batch_of(tables, kv_lens, counts):
    """The last sequences generate, as long as they have equally many new tokens, and few."""
    prompts, each = len(counts), counts[-1]
    while prompts and counts[prompts - 1] == each and 0 < each <= 1 + MOST_DRAFTS:
        prompts -= 1
    each = each if prompts < len(counts) else 1
    return attngen.Batch.from_lengths(
        kv_lens=kv_lens, prompt_lens=counts[:prompts], generation_tokens=each, **tables
    )


def run(layer, sequences, plan):
    """Each step of `plan` gives every sequence's numbers of real new tokens, and of drafts to be rejected."""
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for step in plan:
        parts = [
            torch.cat([x[first : first + real], torch.randn_like(x[:rejected])])
            for x, first, (real, rejected) in zip(sequences, done, step, strict=True)
        ]
        counts = [len(part) for part in parts]
        kv_lens = [old + new for old, new in zip(done, counts, strict=True)]
        found = layer(torch.cat(parts), batch_of(layer.tables, kv_lens, counts))
        for i, (part, (real, _)) in enumerate(zip(found.split(counts), step, strict=True)):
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
