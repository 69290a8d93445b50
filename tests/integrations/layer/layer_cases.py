"""What AttentionLayer must do, as functions of the device. They run on the CPU path and on a GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from tests.integrations.layer.layer_oracle import (
    PAGE_SIZE,
    PAGES_EACH,
    Sequences,
    assert_right,
    dense,
    heads_layer,
    ints,
    latent_layer,
    poisoned,
)
from tests.integrations.layer.sharing_cases import noted_calls

import attngen
from attngen import mla
from attngen._core.formats import FP8, quantize

CASES = {}
LAYERS = {"heads": heads_layer, "latent": latent_layer}


def case(function):
    CASES[function.__name__] = function
    return function


def for_both_kinds(function):
    CASES.update({f"{function.__name__}-{kind}": partial(function, make) for kind, make in LAYERS.items()})
    return function


def _serves(make, changes, device):
    on_device = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in changes.items()}
    Sequences(make(device, **on_device), device).serve()


_SCALES = {"k_scale": torch.tensor([0.03]), "v_scale": torch.tensor([0.05])}
_WEIGHT = torch.linspace(0.5, 2, 64)
_HEADS = {
    "plain": {},
    "no rope": {"rope": None},
    "interleaved": {"rope_interleaved": True, "scale": 0.2},
    "narrow values": {"v_dim": 32},
    "fp8": {"kv_dtype": FP8, **_SCALES},
    "e5m2": {"kv_dtype": torch.float8_e5m2, **_SCALES},
    "norm": {"norm_eps": 0.5, "q_norm_weight": _WEIGHT, "k_norm_weight": _WEIGHT.flip(0), "norm_v": True},
    "norm without rope": {"norm_eps": 0.5, "q_norm_weight": _WEIGHT.bfloat16(), "rope": None},
    "int8": {"kv_dtype": torch.int8, **_SCALES},
    "nvfp4": {"kv_dtype": torch.uint8, **_SCALES},
    "nvfp4 narrow values": {"kv_dtype": torch.uint8, "v_dim": 32},
    "window and sinks": {"window": (20, 0), "sinks": torch.linspace(-1, 4, 6)},
    "ring": {"window": (9, 0), "kept_tokens": 3, "ring_size": 83},
    "chunks": {"chunk_size": 24},
    "softcap and alibi": {"softcap": 1.5, "alibi_slopes": torch.linspace(0.01, 0.4, 6), "rope": None},
    "not causal": {"causal": False},
}
_LATENT = {
    "plain": {},
    "small budget": {"prefix_budget": 20, "scale": 0.1},
    "fp8": {"kv_dtype": FP8, "k_scale": _SCALES["k_scale"]},
    "packed": {"kv_dtype": torch.uint8},
    "sinks": {"sinks": torch.linspace(-1, 4, 6)},
    "no rope": {"rope": None, "rope_interleaved": False, "rope_dim": 64},
    "absorbed": {"up_projection": None, "head_dim": 576, "scale": 0.05},
}
CASES |= {f"serves-heads-{name}": partial(_serves, heads_layer, x) for name, x in _HEADS.items()}
CASES |= {f"serves-latent-{name}": partial(_serves, latent_layer, x) for name, x in _LATENT.items()}


@case
def a_ring_is_lapped(device):
    sequences = Sequences(heads_layer(device, window=(9, 0), kept_tokens=3, ring_size=32), device, 1)
    sequences.page_table = sequences.page_table[:, :2]
    for _ in range(4):
        sequences.step({0: 19})
        sequences.step({}, [0])


@case
def a_chunk_too_long_for_the_ring_leaves_the_window_intact(device):
    sequences = Sequences(layer := heads_layer(device, window=(9, 0), ring_size=32), device, 1)
    sequences.step({0: 20})
    cached = sequences.rows[0]
    step = *sequences.extend({0: 40}), sequences.pool
    for call in (layer, layer.preprocess):
        with pytest.raises(ValueError, match="ring_size must hold"):
            call(*step)
    sequences.rows[0] = cached
    sequences.step({0: 20})


@for_both_kinds
def what_attention_refuses_is_not_cached(make, device):
    sequences = Sequences(layer := make(device, scale=-1.0), device)
    for step in (({0: 5},), ({}, [1]), ({2: 5}, [3])):
        with pytest.raises(ValueError, match="scale"):
            layer(*sequences.extend(*step), sequences.pool)
    assert sequences.pool.data.isnan().all()


def _reuses_a_batch(in_place, device):
    sequences = Sequences(layer := latent_layer(device, prefix_budget=64), device)
    with torch.inference_mode():
        qkv, batch = sequences.extend({0: 20, 1: 20})
        assert batch._prefix_bound == 0  # so that a first prompt takes no round over the cache
        layer(qkv, batch, sequences.pool)
        qkv, following = sequences.extend({0: 20, 1: 20})
        if in_place:
            batch.kv_lens.copy_(following.kv_lens)
        else:
            batch = replace(batch, kv_lens=following.kv_lens)
        assert_right(layer(qkv, batch, sequences.pool), sequences.expected)


CASES |= {f"reuses_a_batch-in_place={x}": partial(_reuses_a_batch, x) for x in (False, True)}


def _zeroes_padding_rows(make, changes, device):
    sinks = {"sinks": torch.zeros(6, device=device)} if changes else {}  # with which prompts are absorbed
    sequences = Sequences(layer := make(device, **sinks), device)
    qkv, batch = sequences.extend({0: 5}, prompt_tokens=9)
    qkv = torch.cat([qkv, sequences.random_rows(4)])
    for _ in range(2):
        out = layer(qkv, replace(batch, max_seqlen_q=None), sequences.pool)
        assert_right(out[:5], sequences.expected)
        assert not out[5:].any()
        out.fill_(torch.nan)  # for the next call to find, if it is given this memory
        del out


CASES |= {
    f"zeroes_padding_rows-{kind}-sinks={sinks}": partial(_zeroes_padding_rows, make, sinks)
    for kind, make in LAYERS.items()
    for sinks in (False, True)
}


@for_both_kinds
def autocast_changes_nothing(make, device):
    sequences = Sequences(layer := make(device), device)
    sequences.step({0: 20, 1: 3})
    step = *sequences.extend({}, [0, 1]), sequences.pool
    expected = layer(*step, return_softmax="lse")
    with torch.autocast(device.type, torch.float16):
        assert all(map(torch.equal, layer(*step, return_softmax="lse"), expected))


@case
def copy_pages_skips_a_pair_with_a_negative_page(device):
    pool = heads_layer(device).new_pool(4, PAGE_SIZE, device=device)
    before = pool.data.normal_().clone()
    pool.copy_pages(ints([-1, 99], device), ints([2, -1], device))
    assert torch.equal(pool.data, before)
    pool.copy_pages(ints([2, 0, -1, 1], device), ints([-1, 1, 2, 0], device).long())
    assert torch.equal(pool.data, before[[1, 0, 2, 3]])


@for_both_kinds
def layers_share_a_primary_and_a_secondary_pool(make, device):
    first, pages = make(device), 4 * PAGES_EACH
    pool = poisoned(
        first.new_pool(pages // 2, PAGE_SIZE, layers=3, secondary_pages=pages // 2, device=device)
    )
    layers = [Sequences(replace(first, index=i), device, pool=pool) for i in (2, 0)]
    layers[1].random.manual_seed(5)  # the same pages, but other tokens
    used = layers[0].page_table[:2, :4]
    assert (used < pool.primary_pages).any() and (used >= pool.primary_pages).any()
    for step in (({0: 60, 1: 50},), ({0: 9}, [1])):
        for sequences in layers:
            sequences.step(*step)
    assert pool.caches(1)[0].isnan().all()

    # Every page changes pools.
    old = torch.arange(pages, device=device)
    pool.copy_pages(old, (old + pages // 2) % pages)
    for sequences in layers:
        sequences.page_table = (sequences.page_table + pages // 2) % pages
        sequences.step({}, [0, 1])


@for_both_kinds
def the_stages_run_apart_in_a_workspace_of_the_stated_size(make, device):
    sequences = Sequences(layer := make(device), device)
    sequences.step({0: 150, 1: 20})
    qkv, batch = sequences.extend({2: 40, 1: 7}, [0])
    phases_apart = batch if layer.latent_dim else replace(batch)
    whole = layer(qkv, phases_apart, sequences.pool, return_softmax="stats")
    if device.type == "cuda":
        size, slices = layer.workspace_layout(qkv, batch, sequences.pool, return_softmax="stats")
    else:  # which needs no library, and no scratch
        size, slices = attngen._layer.workspace.lay_out(layer._stages.buffers(layer, batch))
    memory = torch.full((size + 256,), 0xFF, dtype=torch.uint8, device=device)
    prepared = layer.preprocess(qkv, batch, sequences.pool, workspace=memory[:size])
    assert prepared.prompt_q.data_ptr() == memory[slices["q"]].data_ptr()
    apart = layer.attend(prepared, batch, workspace=memory[:size], return_softmax="stats")
    assert all(map(torch.equal, apart, whole)) and (memory[size:] == 0xFF).all()
    assert apart[1].shape == (48, 6, 2)
    assert_right(apart[0], sequences.expected)
    assert_right(layer(qkv, batch, sequences.pool, workspace=memory[:size]), sequences.expected)
    assert (memory[size:] == 0xFF).all()


@for_both_kinds
def one_graph_follows_lengths_and_padding(make, device):
    sequences = Sequences(layer := make(device), device)
    sequences.step({0: 14, 1: 63, 2: 1})
    qkv, lengths, table = sequences.random_rows(3), ints([0] * 3, device), sequences.page_table[:3].clone()
    out = qkv.new_empty(3, 6, layer._v_dim)

    def replay():
        schedule = mla.schedule(lengths) if layer.latent_dim else None
        layer(qkv, attngen.Batch(table, lengths, schedule=schedule), sequences.pool, out=out)

    if device.type == "cuda":
        replay()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replay()
        replay = graph.replay
    for running in ([0, 1, 2], [1, 0], [2], [0, 1, 2]):
        new, batch = sequences.extend({}, running)
        count = len(running)
        qkv[:count], table[:count], lengths[:count], lengths[count:] = new, batch.page_table, batch.kv_lens, 0
        replay()
        assert_right(out[:count], sequences.expected)
        assert not out[count:].any()


@case
def a_mixed_step_is_one_call_unless_its_phases_differ(device):
    sequences = Sequences(layer := heads_layer(device), device)
    sequences.step({0: 30, 1: 12})
    qkv, batch = sequences.extend({2: 70}, [0, 1], 2)

    def calls_of(batch, layer=layer):
        with noted_calls() as calls:
            out, lse = layer(qkv, batch, sequences.pool, return_softmax="lse")
        assert_right(out, sequences.expected)
        assert lse.shape == (74, 6)
        return len(calls)

    assert calls_of(batch) == 1 and batch._joined().max_seqlen_q == 70
    assert calls_of(batch, replace(layer, batch_invariant=True)) == 2
    with_q_lens = {"generation_tokens": 2, "q_lens": ints([2, 2], device)}
    assert calls_of(attngen.Batch.from_lengths(batch.page_table, [70, 32, 14], [70], **with_q_lens)) == 2
    batch.kv_lens.add_(0)
    assert calls_of(batch) == 2
    padded = attngen.Batch.from_lengths(batch.page_table, [70, 32, 0], [70], generation_tokens=2)
    assert not layer(qkv, padded, sequences.pool)[-2:].any()


@case
def drafts_form_trees_of_any_size(device):
    sequences = Sequences(layer := heads_layer(device), device)
    sequences.step({0: 30, 1: 12})
    qkv, batch = sequences.extend({2: 3}, [0, 1], 4)
    parents_bits, depths = [0b1, 0b11, 0b101, 0b1101], [0, 1, 1, 2]
    batch = replace(
        batch,
        kv_lens=ints([3, 34, 15], device),
        q_lens=ints([4, 3], device),
        tree_mask=ints(parents_bits * 2, device)[:, None],
        positions=ints([0, 1, 2, *(start + depth for start in (30, 12) for depth in depths)], device),
    )
    out = layer(qkv, batch, sequences.pool)
    assert_right(out[:3], partial(dense, layer, sequences.rows[2], 3))
    for sequence, start, row, path in ((0, 30, 3, [0, 2, 3]), (0, 30, 3, [0, 1]), (1, 12, 7, [0, 2])):
        rows = sequences.rows[sequence][[*range(start), *(start + draft for draft in path)]]
        assert_right(out[[row + draft for draft in path]], partial(dense, layer, rows, len(path)))
    assert not out[-1].any()


@case
def beams_read_through_one_another_beside_a_prompt(device):
    sequences = Sequences(layer := heads_layer(device), device)
    sequences.step({0: 20, 1: 20})
    sources = torch.randint(2, (1, 2, PAGES_EACH * PAGE_SIZE), generator=sequences.random).int().to(device)
    sources[0, :, 20] = ints([0, 1], device)
    out = layer(*sequences.extend({2: 9}, [0, 1], cache_indirection=sources), sequences.pool)
    assert_right(out[:9], partial(dense, layer, sequences.rows[2], 9))
    for beam in (0, 1):
        rows = torch.where(sources[0, beam, :21, None] == 0, *sequences.rows[:2])
        assert_right(out[9 + beam][None], partial(dense, layer, rows, 1))


@case
def multimodal_positions_go_on_as_plain_ones(device):
    sequences = Sequences(layer := heads_layer(device, mrope_sections=(8, 12, 12)), device)
    positions = torch.randint(50, (3, 25), generator=sequences.random).to(device)
    positions[:, -1] = 51
    out = layer(*sequences.extend({0: 24}, positions=positions[:, :24]), sequences.pool)
    last = layer(*sequences.extend({}, [0], positions=positions[0, 24:]), sequences.pool)
    assert_right(torch.cat([out, last]), partial(dense, layer, sequences.rows[0], 25, positions=positions))


@case
def generation_attends_listed_blocks(device):
    sequences = Sequences(layer := heads_layer(device), device)
    sequences.step({0: 70})
    qkv, batch = sequences.extend({1: 40}, [0])
    out = layer(qkv, batch, sequences.pool, key_blocks=ints([[[4, 1]]], device), key_block_size=16)
    assert_right(out[:40], partial(dense, layer, sequences.rows[1], 40))
    visible = torch.isin(torch.arange(71, device=device) // 16, ints([4, 1], device))
    assert_right(out[40:], partial(dense, layer, sequences.rows[0], 1, visible=visible))


@case
def a_prompt_is_compacted_after_it_is_attended(device):
    sequences = Sequences(layer := heads_layer(device, kv_dtype=torch.uint8), device)
    keep = ints([[[0, 3, 17, 39], [2, 20, 21, 38]]], device)
    assert_right(layer(*sequences.extend({0: 40}), sequences.pool, keep=keep), sequences.expected)
    qkv, batch = sequences.extend({}, [0], positions=ints([40], device))
    out = layer(qkv, replace(batch, kv_lens=ints([5], device)), sequences.pool)
    visible = torch.zeros(2, 41, dtype=torch.bool, device=device).scatter(1, keep[0].long(), True)
    visible[:, 40] = True
    assert_right(
        out, partial(dense, layer, sequences.rows[0], 1, visible=visible.repeat_interleave(3, 0)[:, None])
    )


@case
def cross_attention_caches_the_encoder_once(device):
    plain = heads_layer(device, rope=None, causal=False)
    sequences, layer = Sequences(plain, device), replace(plain, cross=True, causal=True)
    sequences.extend({0: 45, 1: 18})
    first, second = sequences.rows[:2]
    width = layer.qkv_widths[0]

    def step(order, qs, prompt_lens=(), **options):
        lengths = [len(sequences.rows[sequence]) for sequence in order]
        batch = attngen.Batch.from_lengths(sequences.page_table[order], lengths, prompt_lens)
        return layer(torch.cat(qs)[:, :width], batch, sequences.pool, **options)

    a = step([0], [first[-4:-2]], [2], encoder_kv=first[:, width:])
    b = step([1, 0], [second[-4:-1], first[-2:-1]], [3], encoder_kv=second[:, width:])
    c = step([0, 1], [first[-1:], second[-1:]])
    assert_right(torch.cat([a, b[3:], c[:1]]), partial(dense, plain, first, 4))
    assert_right(torch.cat([b[:3], c[1:]]), partial(dense, plain, second, 4))


def _quantizes_its_output(dtype, device):
    sequences, scale = Sequences(layer := heads_layer(device), device), torch.tensor([0.01], device=device)
    sequences.step({0: 20})
    qkv, batch = sequences.extend({1: 30}, [0])
    expected, expected_scales = quantize(layer(qkv, batch, sequences.pool), dtype, scale)
    scales = None if expected_scales is None else torch.zeros_like(expected_scales)
    out = replace(layer, out_dtype=dtype, out_scale=scale)(
        qkv, batch, sequences.pool, out_block_scales=scales
    )
    assert out.dtype == dtype and torch.equal(out.view(torch.uint8), expected.view(torch.uint8))
    assert scales is None or torch.equal(scales.float(), expected_scales.float())


CASES |= {f"quantizes_its_output-{x}": partial(_quantizes_its_output, x) for x in (FP8, torch.uint8)}


@for_both_kinds
def prompts_compute_in_fp8(make, device):
    scale = torch.tensor([0.02], device=device)
    sequences = Sequences(make(device, kv_dtype=FP8, k_scale=scale), device)
    sequences.step({0: 50, 1: 9})
    qkv, batch = sequences.extend({0: 70}, [1])
    layer = replace(sequences.layer, q_scale=scale)
    prepared = layer.preprocess(qkv, batch, sequences.pool)
    assert (prepared.prompt_q.dtype, prepared.generation_q.dtype) == (FP8, torch.bfloat16)
    out, exact = layer.attend(prepared, batch), sequences.expected(torch.float64)
    assert (out - exact).norm() < torch.finfo(FP8).eps * exact.norm()  # a few roundings of a quarter of that
    assert_right(out[70:], lambda dtype: sequences.expected(dtype)[70:])


@case
def a_sparse_layer_attends_listed_slots(device):
    sequences = Sequences(layer := latent_layer(device, sparse=True, kv_dtype=torch.uint8), device)
    for step in (({0: 50, 1: 20},), ({1: 30}, [0], 2)):
        qkv, batch = sequences.extend(*step)
        lists, masks = [], []
        for sequence, new in sequences.new.items():
            numbers = torch.arange(len(sequences.rows[sequence]), device=device)
            distance = numbers[-new:, None] - numbers
            masks.append((distance >= 0) & (distance % 3 == 0))
            slots = sequences.page_table[sequence, numbers // PAGE_SIZE] * PAGE_SIZE + numbers % PAGE_SIZE
            lists.append(
                torch.nn.functional.pad(slots.where(masks[-1], -1), (0, 64 - len(numbers)), value=-1)
            )
        out = layer(qkv, batch, sequences.pool, indices=torch.cat(lists).int())
        for found, mask, sequence in zip(
            out.split([*sequences.new.values()]), masks, sequences.new, strict=True
        ):
            assert_right(found, partial(dense, layer, sequences.rows[sequence], len(found), visible=mask))


@case
def a_sparse_layer_takes_counts_and_a_second_pool(device):
    """The second pool is the first again, so the two lists together are all of the keys."""
    sequences = Sequences(layer := latent_layer(device, sparse=True), device)
    qkv, batch = sequences.extend({0: 40})
    numbers = torch.arange(64, dtype=torch.int32, device=device)
    slots = (sequences.page_table[0, numbers // PAGE_SIZE] * PAGE_SIZE + numbers % PAGE_SIZE).expand(40, -1)
    seen = numbers[:40] + 1
    first = {"indices": slots, "counts": seen.clamp(max=16)}
    second = {"extra_indices": slots[:, 16:], "extra_counts": (seen - 16).clamp(min=0)}
    out = layer(qkv, batch, sequences.pool, **first, **second, extra_cache=sequences.pool.caches(0)[0][0])
    assert_right(out, sequences.expected)


def _passes_on(name, device):
    """Each of these gives what it gives to paged_attention, which is not what comes without it."""
    counts = torch.zeros(2, 2, dtype=torch.int64, device=device)
    settings, fields = {
        "distance_bias": ({"distance_bias": torch.randn(6, 9, device=device)}, {}),
        "mask": ({}, {"mask": attngen.Mask.from_bool(torch.rand(1, 1, 190, 190, device=device) < 0.5)}),
        "key_ranges": ({}, {"key_ranges": ints([[20, 90]] * 190, device)}),
        "skip_softmax": ({"skip_softmax": 100.0}, {}),
    }[name]
    sequences = Sequences(layer := heads_layer(device, **settings), device)
    qkv, batch = sequences.extend({0: 190}, **fields)
    ours, theirs = ({"skip_counts": x} if name == "skip_softmax" else {} for x in counts)
    prepared = layer.preprocess(qkv, batch, sequences.pool)
    step = prepared.prompt_q, prepared.k_cache, prepared.v_cache, batch.page_table, batch.kv_lens
    attend = partial(attngen.paged_attention, *step, causal=True, cu_seqlens_q=batch.cu_seqlens_q)
    out = layer.attend(prepared, batch, **ours)
    assert torch.equal(out, attend(**settings, **fields, **theirs)) and torch.equal(*counts)
    assert counts.any() if ours else not torch.equal(out, attend())


CASES |= {
    f"passes_on-{name}": partial(_passes_on, name)
    for name in ("distance_bias", "mask", "key_ranges", "skip_softmax")
}
