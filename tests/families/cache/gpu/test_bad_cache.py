"""Bad values in the calls that write a cache, and in the Sage quantiser's.

On the CPU path the same calls must raise, having written nothing.
"""

import random

import pytest
import torch
from tests.support.bad_values import (
    SEEDS,
    above,
    assert_reported,
    bad_scale,
    below,
    guarded_call,
    outside,
    same_bits,
)
from tests.support.gpu import RUNS_KERNELS
from torch.utils._pytree import tree_map_only

import attngen
from attngen import reference

FP8 = torch.float8_e4m3fn
BATCH, PAGE, WIDTH, ROWS = 4, 4, 6, 3
ROOM, PAGES = PAGE * WIDTH, BATCH * WIDTH
TABLE_LENGTH = 20  # of RoPE
CACHES = "k_cache", "v_cache"

every_seed = pytest.mark.parametrize("seed", SEEDS)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def cloned(call):
    return tree_map_only(torch.Tensor, torch.clone, call)


def page_table():
    return torch.arange(PAGES, dtype=torch.int32).view(BATCH, WIDTH)


def run(operation, call, device):
    """The call's tensors afterwards and its result, on the CPU, and its reports."""
    result, placed, reports = guarded_call(device, operation, call)
    return *tree_map_only(torch.Tensor, torch.Tensor.cpu, (placed, result)), reports


def run_bad(operation, call, device, argument, request, value):
    if not RUNS_KERNELS:
        given = cloned(call)
        with pytest.raises(ValueError, match=argument):
            operation(**given)
        assert all(same_bits(given[name], call[name]) for name in (*CACHES, "q", "caches") if name in call)
        pytest.skip("the CPU path has refused the call")
    after, result, reports = run(operation, call, device)
    assert_reported(reports, argument, request, value)
    return after, result


def spoil(call, name, index, value):
    call[name][index] = value
    return value


# append_kv and rotate


def append_call(rng, by_slots=False):
    """Request r has the pages from r * WIDTH, and its new tokens are the first three slots of the third."""
    dim, heads = rng.choice([(64, 4), (128, 32), (320, 6)])
    call = {
        name: torch.randn(BATCH, ROWS, count, dim).bfloat16()
        for name, count in (("q", heads), ("k", 2), ("v", 2))
    }
    dtype = rng.choice([torch.bfloat16, FP8, torch.float8_e5m2])
    call |= {name: torch.randn(PAGES, PAGE, 2, dim).to(dtype) for name in CACHES}
    call |= {name: torch.rand(BATCH, 2) + 0.5 for name in ("k_scale", "v_scale")}
    call |= {"rope": attngen.rope.plain(dim // 2, TABLE_LENGTH), "q_lens": ints([ROWS] * BATCH)}
    if rng.random() < 0.5:
        call |= {"norm_eps": 1e-6, "q_norm_weight": torch.randn(dim), "norm_v": True}
    if by_slots:
        slots = torch.arange(BATCH)[:, None] * ROOM + 2 * PAGE + torch.arange(ROWS)
        return call | {"slot_mapping": slots, "positions": torch.randint(TABLE_LENGTH, (BATCH, ROWS))}
    return call | {"page_table": page_table(), "kv_lens": ints([9] * BATCH), "kv_starts": ints([2] * BATCH)}


def ragged(call, offsets):
    rows = {
        name: call[name].flatten(0, 1)
        for name in ("q", "k", "v", "slot_mapping", "positions")
        if name in call
    }
    return call | rows | {"cu_seqlens_q": ints(offsets), "q_lens": None}


def appended(call):
    after = cloned(call)
    reference.append_kv(**after)
    return after


def assert_only_lost(after, before, right, lost):
    """The tokens of `lost` [batch, rows] have NaN for queries, and are not in the cache."""
    q, right_q = (call["q"].view(BATCH, ROWS, -1) for call in (after, right))
    assert q[lost].isnan().all()
    assert same_bits(q[~lost], right_q[~lost])
    slots = torch.zeros(BATCH, ROOM, 1, dtype=torch.bool)
    slots[:, 2 * PAGE : 2 * PAGE + ROWS, 0] = lost
    for name in CACHES:
        found, old, new = (
            call[name].view(torch.uint8).view(BATCH, ROOM, -1) for call in (after, before, right)
        )
        assert torch.equal(found, torch.where(slots, old, new))


def tokens_at(*index):
    lost = torch.zeros(BATCH, ROWS, dtype=torch.bool)
    lost[index] = True
    return lost


# By name: the argument, the index within the request, and a bad value.
APPEND_FAULTS = {
    "page": ("page_table", (2,), lambda rng: outside(rng, 0, PAGES)),
    "length": ("kv_lens", (), lambda rng: above(rng, ROOM - 1)),
    "length past the tables": ("kv_lens", (), lambda rng: TABLE_LENGTH + 1),
    "start": ("kv_starts", (), lambda rng: outside(rng, 0, ROOM + 1)),
    "queries": ("q_lens", (), lambda rng: above(rng, ROWS + 1)),
    "k_scale": ("k_scale", (1,), bad_scale),
    "v_scale": ("v_scale", (0,), bad_scale),
}


@every_seed
@pytest.mark.parametrize("fault", APPEND_FAULTS)
def test_a_bad_request_is_not_appended(device, fault, seed):
    rng = random.Random(seed)
    call, request = append_call(rng), rng.randrange(BATCH)
    name, index, bad = APPEND_FAULTS[fault]
    if seed % 2:
        call = ragged(call, range(0, BATCH * ROWS + 1, ROWS)) | {"q_lens": call["q_lens"]}
    right = appended(call)
    value = spoil(call, name, (request, *index), bad(rng))
    after, _ = run_bad(attngen.append_kv, call, device, name, request, value)
    assert_only_lost(after, call, right, tokens_at(request))


@every_seed
@pytest.mark.parametrize(
    ("name", "low", "end"), [("slot_mapping", -1, BATCH * ROOM), ("positions", 0, TABLE_LENGTH)]
)
def test_a_bad_token_is_not_appended(device, name, low, end, seed):
    rng = random.Random(seed)
    call, token = append_call(rng, by_slots=True), (rng.randrange(BATCH), rng.randrange(ROWS))
    right = appended(call)
    value = spoil(call, name, token, rng.choice([outside(rng, low, end, bits=64), 2**32]))
    after, _ = run_bad(attngen.append_kv, call, device, name, token[0], value)
    assert_only_lost(after, call, right, tokens_at(*token))


@every_seed
@pytest.mark.parametrize("end", ["first", "last"])
def test_a_request_with_rows_outside_the_tensor_is_not_appended(device, end, seed):
    rng = random.Random(seed)
    call = ragged(append_call(rng, by_slots=seed % 2), range(0, BATCH * ROWS + 1, ROWS))
    right = appended(call)
    request, index, value = (
        (0, 0, below(rng)) if end == "first" else (BATCH - 1, BATCH, above(rng, BATCH * ROWS + 1))
    )
    spoil(call, "cu_seqlens_q", index, value)
    after, _ = run_bad(attngen.append_kv, call, device, "cu_seqlens_q", request, value)
    assert_only_lost(after, call, right, tokens_at(request))


@every_seed
def test_a_bad_offset_in_the_middle_spares_the_requests_that_it_does_not_bound(device, seed):
    rng = random.Random(seed)
    call = ragged(append_call(rng), range(0, BATCH * ROWS + 1, ROWS))
    right = appended(call)
    value = spoil(call, "cu_seqlens_q", 2, outside(rng, 0, BATCH * ROWS + 1))
    after, _ = run_bad(attngen.append_kv, call, device, "cu_seqlens_q", 1 if value > 0 else 2, value)
    assert_only_lost(after, call, right, tokens_at(slice(1, 3)))


def test_a_bad_request_without_a_row_is_reported(device):
    call = ragged(append_call(random.Random(0)), [0, 3, 6, 12, 15])
    run_bad(attngen.append_kv, call, device, "cu_seqlens_q", 3, 15)


def test_a_bad_scale_that_all_share_blames_none(device):
    call = append_call(random.Random(0)) | {"k_scale": torch.zeros(1)}
    after, _ = run_bad(attngen.append_kv, call, device, "k_scale", None, 0.0)
    assert_only_lost(after, call, call, tokens_at(slice(None)))


def assert_as_the_reference(operation, call, device, *written):
    after, _, reports = run(operation, call, device)
    getattr(reference, operation.__name__)(**call)
    assert not reports
    assert all(same_bits(after[name], call[name]) for name in written)


@every_seed
@pytest.mark.parametrize("padding", ["kv_lens", "q_lens", "cu_seqlens_q", "slot_mapping"])
def test_junk_that_append_kv_does_not_use(device, padding, seed):
    rng = random.Random(seed)
    call = append_call(rng, by_slots=padding == "slot_mapping")
    call.setdefault("positions", torch.randint(TABLE_LENGTH, (BATCH, ROWS)))
    call["positions"][-1], call["k_scale"][-1] = outside(rng, 0, TABLE_LENGTH, bits=64), bad_scale(rng)
    if padding == "slot_mapping":
        call["slot_mapping"][-1] = -1
    else:
        call["page_table"][:, 3:] = call["page_table"][-1] = outside(rng, 0, PAGES)
        call["kv_starts"][-1], call["kv_lens"][-1] = outside(rng, 0, ROOM + 1), above(rng, ROOM + 1)
        if padding == "cu_seqlens_q":
            call = ragged(call, [0, 3, 6, 9, below(rng, 10)])
        else:
            call[padding][-1] = below(rng, 1)
    assert_as_the_reference(attngen.append_kv, call, device, "q", *CACHES)


def test_offsets_that_fall_back_to_0_hide_no_request(device):
    tokens, batch = 50, 200
    x, caches = (
        torch.randn(tokens, 1, 16).half(),
        {name: torch.zeros(batch, 1, 1, 16).half() for name in CACHES},
    )
    call = {"k": x, "v": x, "page_table": ints(range(batch))[:, None], "kv_lens": ints([1] * batch), **caches}
    call["cu_seqlens_q"] = ints([*range(tokens + 1)] + [0] * (batch - tokens))
    assert_as_the_reference(attngen.append_kv, call, device, *CACHES)
    assert torch.equal(call["k_cache"][:tokens, 0], x)


@every_seed
@pytest.mark.parametrize("sections", [None, (8, 4, 4)])
def test_a_position_outside_the_tables_rotates_to_nan(device, sections, seed):
    rng = random.Random(seed)
    positions = torch.randint(TABLE_LENGTH, (3, 9) if sections else (9,), dtype=torch.int32)
    call = {"x": torch.randn(9, 5, 64).half(), "rope": attngen.rope.plain(32, TABLE_LENGTH)}
    call |= {"positions": positions, "mrope_sections": sections}
    right, token = reference.rope.rotate(**call), rng.randrange(9)
    value = spoil(call, "positions", (seed % 3, token) if sections else token, outside(rng, 0, TABLE_LENGTH))
    _, out = run_bad(attngen.rope.rotate, call, device, "positions", token, value)
    others = torch.arange(9) != token
    assert out[token].isnan().all()
    assert same_bits(out[others], right[others])


# move_kv and compact_kv


def moving_call(**own):
    caches = torch.randn(3, PAGES, PAGE, 2, 64).bfloat16()
    return {"caches": caches, "page_table": page_table(), "kv_starts": ints([2] * BATCH), **own}


def move_call():
    """Slots 7, 9 and 12 go to 6, 7 and 8."""
    return moving_call(prefix_lens=ints([4] * BATCH), accepted=ints([[1, 3, 6, -1]] * BATCH))


def compact_call():
    return moving_call(chosen=ints([[[1, 3, 6, 10, -1, -1]]] * BATCH))


MOVE_FAULTS = {
    "source's page": (attngen.move_kv, "page_table", (3,), lambda rng: outside(rng, 0, PAGES)),
    "destination's page": (attngen.move_kv, "page_table", (1,), lambda rng: outside(rng, 0, PAGES)),
    "start": (attngen.move_kv, "kv_starts", (), lambda rng: outside(rng, 0, ROOM + 1)),
    "prefix": (attngen.move_kv, "prefix_lens", (), lambda rng: outside(rng, 0, ROOM - 2)),
    "draft": (attngen.move_kv, "accepted", (1,), lambda rng: outside(rng, -1, ROOM - 6)),
    "compacted page": (attngen.compact_kv, "page_table", (3,), lambda rng: outside(rng, 0, PAGES)),
    "compacted start": (attngen.compact_kv, "kv_starts", (), lambda rng: outside(rng, 0, ROOM + 1)),
    "chosen token": (attngen.compact_kv, "chosen", (0, 3), lambda rng: outside(rng, -1, ROOM - 2)),
    "order": (attngen.compact_kv, "chosen", (0, 2), lambda rng: rng.randrange(4)),
    "token after -1": (attngen.compact_kv, "chosen", (0, 5), lambda rng: 11),
}


@every_seed
@pytest.mark.parametrize("fault", MOVE_FAULTS)
def test_nothing_of_a_bad_request_moves(device, fault, seed):
    rng = random.Random(seed)
    operation, name, index, bad = MOVE_FAULTS[fault]
    call, request = move_call() if operation is attngen.move_kv else compact_call(), rng.randrange(BATCH)
    right, own_pages = cloned(call), slice(request * WIDTH, (request + 1) * WIDTH)
    getattr(reference, operation.__name__)(**right)
    right["caches"][:, own_pages] = call["caches"][:, own_pages]
    value = spoil(call, name, (request, *index), bad(rng))
    after, _ = run_bad(operation, call, device, name, request, value)
    assert same_bits(after["caches"], right["caches"])


def test_a_draft_that_a_ring_cannot_hold_is_bad(device):
    call = move_call() | {"kv_starts": None, "kept_tokens": 2, "ring_size": 9}
    assert_as_the_reference(attngen.move_kv, call, device, "caches")
    run_bad(attngen.move_kv, call, device, "accepted", 1, spoil(call, "accepted", (1, 2), 7))


@every_seed
def test_junk_that_no_move_uses(device, seed):
    rng = random.Random(seed)
    for operation, call, name in (
        (attngen.move_kv, move_call(), "accepted"),
        (attngen.compact_kv, compact_call(), "chosen"),
    ):
        call[name][-1] = -1
        call[name][-1, ..., 0] = 0  # stays where it is
        call["page_table"][:, 4:] = call["page_table"][-1] = outside(rng, 0, PAGES)
        call["kv_starts"][-1] = outside(rng, 0, ROOM + 1)
        if operation is attngen.move_kv:
            call["prefix_lens"][-1] = outside(rng, 0, ROOM)
        assert_as_the_reference(operation, call, device, "caches")


# sage_quantize

TOKENS = 40  # of each request


def sage_call(is_ragged):
    call = {
        name: torch.randn(BATCH, TOKENS, heads, 32).bfloat16()
        for name, heads in (("q", 4), ("k", 2), ("v", 2))
    }
    if is_ragged:
        call = {name: x.flatten(0, 1) for name, x in call.items()}
        call |= {
            name: ints(range(0, BATCH * TOKENS + 1, TOKENS)) for name in ("cu_seqlens_q", "cu_seqlens_k")
        }
    lengths = {"q_lens": ints([37] * BATCH), "kv_starts": ints([2] * BATCH), "kv_lens": ints([30] * BATCH)}
    return call | lengths | {"block_size": (16, 7), "smooth_k": True}


def results_of(result, request):
    *codes, sage = result
    scales = [x.unflatten(1, (BATCH, TOKENS))[:, request] if x.ndim == 2 else x[request] for x in sage[:3]]
    return [x.view(BATCH, -1)[request] for x in codes] + scales


def assert_others_alike(found, right, *spoilt):
    for request in set(range(BATCH)) - set(spoilt):
        assert all(map(same_bits, results_of(found, request), results_of(right, request)))


@every_seed
@pytest.mark.parametrize("name", ["q_lens", "kv_lens", "kv_starts", "cu_seqlens_q", "cu_seqlens_k"])
def test_a_bad_request_gets_sage_scales_of_nan(device, name, seed):
    rng = random.Random(seed)
    call, request = sage_call(name.startswith("cu_") or seed % 2), rng.randrange(BATCH)
    _, right, _ = run(attngen.sage_quantize, call, device)
    if name.startswith("cu_"):
        value = outside(rng, 0, BATCH * TOKENS + 1)
        request, index = (0, 0) if value < 0 else (BATCH - 1, BATCH)
    else:
        index, value = request, outside(rng, 0, TOKENS + 1) if name == "kv_starts" else above(rng, TOKENS + 1)
    _, found = run_bad(attngen.sage_quantize, call, device, name, request, spoil(call, name, index, value))
    assert found[3].v[request].isnan().all()
    assert_others_alike(found, right, request)


@every_seed
@pytest.mark.parametrize("padding", ["q_lens", "kv_lens"])
def test_junk_that_sage_quantize_does_not_use(device, padding, seed):
    rng = random.Random(seed)
    call = sage_call(seed % 2)
    _, right, _ = run(attngen.sage_quantize, call, device)
    call[padding][1], call["kv_starts"][1] = below(rng, 1), outside(rng, 0, TOKENS + 1)
    _, found, reports = run(attngen.sage_quantize, call, device)
    assert not reports
    assert_others_alike(found, right, 1)
    assert not found[1].view(BATCH, -1)[1].any()
    assert all(scales.isfinite().all() for scales in found[3][:3])


@pytest.mark.parametrize("outlier", [torch.nan, torch.inf, 300])
def test_ragged_requests_share_no_scale_and_no_mean(device, outlier):
    call = sage_call(True) | {"block_size": (64, 64)}
    _, right, _ = run(attngen.sage_quantize, call, device)
    for name in "qkv":
        call[name][TOKENS + 5 : TOKENS + 9] = outlier
    _, found, reports = run(attngen.sage_quantize, call, device)
    assert not reports
    assert_others_alike(found, right, 1)


@pytest.mark.parametrize("block", [1, 16, 64])
def test_rows_outside_the_offsets_are_quantised_to_0(device, block):
    call = {name: torch.randn(150, 2, 48).half() for name in "qkv"} | {"block_size": (block, block)}
    call |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints([20, 21, 21, 90, 0, 0]))
    _, (*codes, sage), reports = run(attngen.sage_quantize, call, device)
    *right_codes, right_sage = reference.sage_quantize(**call)
    assert not reports
    assert all(map(same_bits, (*codes, *sage[:3]), (*right_codes, *right_sage[:3])))
    assert not any(x.view(torch.uint8)[rows].any() for x in codes for rows in (slice(20), slice(90, None)))
