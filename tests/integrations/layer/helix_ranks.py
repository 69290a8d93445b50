"""Checks attngen.distributed on three processes, over gloo on loopback. Its argument is the device.

It prints each case's name and "passed", "no kernel" or the failure, as JSON.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tests.integrations.layer.layer_oracle import (
    PAGE_SIZE,
    Sequences,
    assert_right,
    heads_layer,
    latent_layer,
)

import attngen
from attngen import distributed

RANKS = 3
_STEPS = (({0: 47, 1: 0, 2: 5},), ({1: 70}, [0, 2]), ({}, [2, 1, 0]), ({0: 15}, [2], 3), ({}, [0, 1], 4))


def serves(make, device, group=None, **changes):
    """Sequence 2 stays within one page, so two ranks have none of its keys."""
    on_device = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in changes.items()}
    sequences = Sequences(layer := make(device, **on_device), device)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    sequences.page_table = sequences.page_table.roll(rank)[
        :, : -(-5 // ranks)
    ]  # too few for a whole sequence
    mine = slice(rank * layer.heads // ranks, (rank + 1) * layer.heads // ranks)
    found = []  # judged last, as a rank that failed early would leave the others waiting
    for index, step in enumerate(_STEPS):
        qkv, batch = sequences.extend(*step)
        if index % 2:
            batch = distributed.shard(layer, batch, sequences.pool, group=group)
        out = distributed.attend(layer, qkv, batch, sequences.pool, group=group)
        expected = {x: sequences.expected(x, absorbed=True)[:, mine] for x in (torch.float64, torch.bfloat16)}
        found.append((out, expected.get))
    for out, expected in found:
        assert_right(out, expected)
    written = (sequences.pool.caches(0)[0][0].view(torch.uint8) != 0xFF).flatten(2).any(-1).sum()
    assert written == sum(
        distributed.local_lens(len(rows), PAGE_SIZE, group=group) for rows in sequences.rows
    )


def serves_in_a_group(device):
    group = dist.new_group([1, 2])
    if dist.get_rank():
        serves(heads_layer, device, group)
    else:
        with pytest.raises(ValueError, match="group must include this process"):
            distributed.local_lens(5, 16, group=group)


def merges_stats_of_batched_parts(device):
    generator, rank = torch.Generator().manual_seed(0), dist.get_rank()
    q, k, v = (torch.randn(2, n, 3, 64, generator=generator).bfloat16().to(device) for n in (5, 50, 50))
    keys = (slice(0, 41), slice(41, 41), slice(41, 50))[rank]
    out, stats = distributed.merge(*attngen.attention(q, k[:, keys], v[:, keys], return_softmax="stats"))
    q, k, v = (x[:, :, rank, None] for x in (q, k, v))

    def whole(dtype):
        scores = q[:, :, 0].to(dtype) @ k[:, :, 0].to(dtype).mT / 8
        return (scores.softmax(-1) @ v[:, :, 0].to(dtype))[:, :, None]

    assert_right(out, whole)
    _, exact = attngen.reference.attention(q.double(), k.double(), v.double(), return_softmax="stats")
    torch.testing.assert_close(stats, exact.float(), atol=0, rtol=1e-4)


def refuses_before_any_exchange(device):
    sequences = Sequences(heads_layer(device), device)
    step = *sequences.extend({}, [0]), sequences.pool
    for changes, message in (
        ({"heads": 4}, "multiple of the group's 3"),
        ({"window": (4, 0)}, "window does not"),
    ):
        with pytest.raises(ValueError, match=message):
            distributed.attend(heads_layer(device, **changes), *step)
    assert sequences.pool.data.isnan().all()


_SINKS = torch.linspace(-1, 4, 6)
CASES = {
    "heads": partial(serves, heads_layer),
    "heads with sinks and softcap": partial(serves, heads_layer, sinks=_SINKS, softcap=2.0),
    "latent": partial(serves, latent_layer),
    "latent, packed, with sinks": partial(serves, latent_layer, kv_dtype=torch.uint8, sinks=_SINKS),
    "a group": serves_in_a_group,
    "merge": merges_stats_of_batched_parts,
    "refusals": refuses_before_any_exchange,
}


def outcomes(device):
    """For a test: runs this file, which starts torch once and forks before anything has used a GPU."""
    command = [sys.executable, "-m", __name__, str(device)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


def _run_rank(rank, device, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    results = {}
    for name, check in CASES.items():
        try:
            check(torch.device(device))
            results[name] = "passed"
        except attngen.NoKernelError:
            results[name] = "no kernel"
        except (Exception, pytest.fail.Exception):
            results[name] = f"rank {rank}: {traceback.format_exc()}"
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def _main(device):
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=_run_rank, args=(rank, device, folder)) for rank in range(RANKS)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
    print(json.dumps({name: max((rank[name] for rank in ranks), key=len) for name in CASES}))


if __name__ == "__main__":
    _main(sys.argv[1])
