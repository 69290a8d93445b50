"""The kernels and the reference read the same requests from a batch, and find the same ones bad."""

import ctypes
import random
from collections import Counter
from itertools import accumulate

import torch
from tests.support.probes import load_probe

from attngen._core.declared import checked
from attngen._families.linear.reference.requests import requests_of
from attngen_families.linear.linear import Mamba2

TABLES = ["cu_seqlens", "seq_lens", "slots", "read_slots", "draft_slots", "accepted", "parents"]
TABLES += ["checkpoint_slots", "checkpoint_offsets"]
MATRICES = ("draft_slots", "parents", "checkpoint_slots", "checkpoint_offsets")
FORMS = [
    ("slots",),
    ("slots", "read_slots", "checkpoint_slots", "checkpoint_offsets"),
    ("draft_slots", "accepted"),
    ("draft_slots", "read_slots", "parents"),
]
BATCH, COLUMNS, POOL = 3, 3, 5


def random_tables(rng):
    """Most entries are good, and the others lie just outside their ranges or far from them."""
    rows = [rng.choice([0, 1, 3, 3, 3, 4]) for _ in range(BATCH)]
    offsets = list(accumulate(rows, initial=1))
    good = {
        "cu_seqlens": lambda request, _: offsets[request],
        "seq_lens": lambda request, _: rng.choice(
            [0, *[rows[request % BATCH]] * 3, rows[request % BATCH] - 1]
        ),
        "accepted": lambda *_: rng.randint(1, COLUMNS),
        "parents": lambda _, column: rng.randrange(column) if column else -1,
        "checkpoint_offsets": lambda _, column: column + 1,
    }

    def entry(name, *place):
        if rng.random() < 0.03:
            return rng.choice([-2, -1, 0, 1, 2, COLUMNS + 1, POOL, offsets[-1] + 2, 2**32, -(2**32)])
        return good[name](*place) if name in good else rng.randrange(-1, POOL)

    names = ["cu_seqlens", *["seq_lens"] * rng.randrange(2), *rng.choice(FORMS)]
    places = [[(request, column) for column in range(COLUMNS)] for request in range(BATCH + 1)]
    tables = {
        name: torch.tensor([[entry(name, *place) for place in row] for row in places]) for name in names
    }
    return tables, offsets[-1] + 1


def by_the_reference(tables, tokens, **options):
    given = {name: x[: BATCH + (name == "cu_seqlens")] for name, x in tables.items()}
    given = {name: x if name in MATRICES else x[:, 0] for name, x in given.items()}
    ones = torch.ones(tokens, 1, 1)
    given |= {"x": ones, "b": ones, "c": ones, "dt": ones[:, 0], "a": ones[0, 0], "out": ones.clone()}
    call = checked(Mamba2, given | options | {"state": torch.ones(POOL, 1, 1, 1)})
    try:
        return requests_of(call)
    except ValueError:
        return None


def test_the_kernels_rules_are_the_reference_s(tmp_path_factory):
    probe, rng, seen = (
        load_probe("families/linear/requests_probe.cpp", tmp_path_factory),
        random.Random(0),
        Counter(),
    )
    for _ in range(1000):
        (tables, tokens), pad_slot = random_tables(rng), rng.choice([-1, 0])
        resumes = torch.tensor([rng.random() < 0.8 for _ in range(BATCH)])
        second = torch.ones(POOL, 1, 1, 1) if "read_slots" in tables and rng.randrange(2) else None
        found = torch.zeros(BATCH, 5, dtype=torch.int32)
        addresses = (ctypes.c_void_p * len(TABLES))(
            *(tables[x].data_ptr() if x in tables else 0 for x in TABLES)
        )
        flags, results = (ctypes.c_void_p(x.data_ptr()) for x in (resumes, found))
        probe.read_batch(
            addresses, flags, BATCH, tokens, COLUMNS, POOL, pad_slot, second is not None, results
        )

        requests = by_the_reference(
            tables, tokens, pad_slot=pad_slot, has_initial_state=resumes, initial_state=second
        )
        seen[requests is None] += 1
        assert found[:, 0].any() == (requests is None), tables
        if requests is not None:
            assert [request.index for request in requests] == found[:, 2].nonzero().flatten().tolist(), tables
        for request in requests or ():
            _, first, length, read_slot, write_slot = found[request.index].tolist()
            assert (first, length) == (request.rows[0].start, request.length), tables
            assert read_slot == (-1 if request.read_slot is None else request.read_slot), tables
            assert write_slot == -1 or request.stores[-1] == (length, write_slot), tables
    assert min(seen[True], seen[False]) > 200
