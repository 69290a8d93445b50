"""What AttentionLayer, Batch and KVPool refuse, and the workspace that the library asks for."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from tests.integrations.layer.layer_cases import LAYERS
from tests.integrations.layer.layer_oracle import Sequences, heads_layer, ints, latent_layer

import attngen

CPU = torch.device("cpu")
ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (heads_layer, {"heads": 0}, "heads must be an int of at least 1"),
        (heads_layer, {"index": -1}, "index must be an int of at least 0"),
        (heads_layer, {"kv_heads": 4}, "kv_heads must divide heads, 6"),
        (heads_layer, {"dtype": torch.int8}, "dtype must be a floating-point"),
        (heads_layer, {"kv_dtype": torch.float16}, "kv_dtype must be dtype"),
        (heads_layer, {"kv_dtype": torch.uint8, "v_dim": 24}, "multiples of 16 for an NVFP4"),
        (heads_layer, {"rope": None, "rope_interleaved": True}, "rope_interleaved needs rope"),
        (heads_layer, {"cross": True}, "rope excludes cross"),
        (heads_layer, {"norm_v": True}, "norm_v needs norm_eps"),
        (heads_layer, {"norm_eps": 1e-6, "q_norm_weight": ONE}, r"q_norm_weight has shape \[1\]"),
        (heads_layer, {"norm_eps": 1e-6, "rope": None, "cross": True}, "norm_eps excludes cross"),
        (latent_layer, {"norm_eps": 1e-6}, "norm_eps excludes latent_dim"),
        (latent_layer, {"kv_dtype": torch.float8_e5m2}, "kv_dtype must be dtype"),
        (heads_layer, {"kv_dtype": torch.float8_e5m2, "q_scale": ONE}, "q_scale needs a kv_dtype"),
        (heads_layer, {"sparse": True}, "sparse needs latent_dim"),
        (heads_layer, {"q_scale": ONE}, "q_scale needs a kv_dtype"),
        (heads_layer, {"k_scale": torch.ones(4, 2)}, r"k_scale has shape \[4, 2\]"),
        (heads_layer, {"sinks": ONE}, r"sinks has shape \[1\], but needs \[6\]"),
        (latent_layer, {"window": (4, 0)}, "window excludes latent_dim"),
        (latent_layer, {"causal": False}, "causal must be True"),
        (latent_layer, {"kv_heads": 2}, "kv_heads must be 1"),
        (latent_layer, {"kv_dtype": torch.int8}, "kv_dtype must be dtype"),
        (latent_layer, {"kv_dtype": torch.uint8, "latent_dim": 256}, r"needs rows of 512 \+ 64"),
        (latent_layer, {"rope_dim": 32}, "rope rotates 64"),
        (latent_layer, {"v_dim": 64}, r"up_projection has shape \[1536, 512\], but needs \[1152, 512\]"),
        (latent_layer, {"up_projection": None}, "head_dim must be 576"),
        (latent_layer, {"up_projection": None, "head_dim": 576}, "scale is needed"),
        (latent_layer, {"prefix_budget": 0}, "prefix_budget must be an int of at least 1"),
        (latent_layer, {"sparse": True, "q_scale": ONE}, "q_scale needs up_projection, and excludes sparse"),
    ],
)
def test_settings(make, changes, message):
    with pytest.raises(ValueError, match=message):
        make(CPU, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lens": torch.tensor([5, 1])}, "kv_lens has dtype torch.int64"),
        ({"page_table": ints([[0]], CPU)}, r"page_table has shape \[1, 1\], but needs \[2, pages\]"),
        ({"cu_seqlens_q": ints([0, 1, 2, 5], CPU)}, "cu_seqlens_q must have 1 to 3 offsets"),
        ({"prompt_tokens": 0}, "give both or neither"),
        ({"cu_seqlens_q": None}, "give both or neither"),
        ({"generation_tokens": 0}, "generation_tokens must be an int of at least 1"),
        ({"positions": ints([0] * 5, CPU)}, r"positions has shape \[5\], but needs \[6\] or \[3, 6\]"),
        ({"tree_mask": ints([[1]] * 5, CPU)}, "tree_mask has shape"),
        (
            {"cu_seqlens_q": ints([0, 2, 5], CPU), "q_lens": ints([], CPU)},
            "q_lens needs sequences that generate",
        ),
    ],
)
def test_batches(changes, message):
    batch = attngen.Batch.from_lengths(ints([[0], [1]], CPU), [5, 1], [5])
    with pytest.raises(ValueError, match=message):
        replace(batch, **changes)


def test_pools():
    layer = heads_layer(CPU)
    data = layer.new_pool(2, 16).data
    for make, message in (
        (lambda: layer.new_pool(2, 0), "page_size must be an int of at least 1"),
        (lambda: attngen.KVPool(data[0]), r"data must have shape \[pages, layers"),
        (lambda: attngen.KVPool(data, secondary_pages=3), "data has 2 pages"),
        (lambda: attngen.KVPool(data).copy_pages(ints([0], CPU), ints([0, 1], CPU)), "targets has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize(
    ("make", "settings", "changes", "error", "message"),
    [
        (heads_layer, {}, {"qkv": torch.zeros(6, 640)}, ValueError, "qkv has dtype torch.float32"),
        (heads_layer, {}, {"qkv": torch.zeros(5, 640).bfloat16()}, ValueError, r"needs \[6, 640\]"),
        (heads_layer, {}, {"batch": None}, TypeError, "batch must be a Batch"),
        (heads_layer, {}, {"pool": ONE}, TypeError, "pool must be a KVPool"),
        (heads_layer, {"index": 1}, {}, ValueError, "index is 1, but the pool has 1 layers"),
        (heads_layer, {"kv_dtype": torch.int8}, {}, ValueError, "pool.data has dtype torch.bfloat16"),
        (heads_layer, {"window": (9, 0), "ring_size": 13}, {}, ValueError, "ring_size must hold"),
        (heads_layer, {"scale": -1.0}, {}, ValueError, "scale"),
        (heads_layer, {}, {"key_block_size": 16}, ValueError, "key_block_size needs"),
        (heads_layer, {}, {"keep": ints([[[3, 1]]], CPU)}, ValueError, "chosen"),
        (latent_layer, {"scale": -1.0}, {}, ValueError, "scale"),
        (heads_layer, {}, {"window": (4, 0)}, TypeError, "unexpected keyword argument 'window'"),
        (heads_layer, {}, {"return_softmax": True}, ValueError, "return_softmax must be"),
        (heads_layer, {}, {"out": torch.zeros(6, 384).bfloat16()}, ValueError, r"out has shape"),
        (heads_layer, {}, {"keep": ints([[0]], CPU)}, ValueError, "keep has shape"),
        (heads_layer, {}, {"encoder_kv": ONE}, ValueError, "encoder_kv needs cross"),
        (heads_layer, {}, {"indices": ONE}, ValueError, "indices needs a sparse latent layer"),
        (
            heads_layer,
            {},
            {"workspace": torch.zeros(8)},
            ValueError,
            "workspace has 32 bytes, but needs 4608",
        ),
        (latent_layer, {}, {"key_block_size": 16}, ValueError, "key_block_size excludes latent_dim"),
        (latent_layer, {}, {"counts": ONE}, ValueError, "counts needs a sparse layer"),
        (latent_layer, {"sparse": True}, {}, ValueError, "a sparse layer needs indices"),
        (latent_layer, {"sparse": True}, {"indices": ints([[0]], CPU)}, ValueError, "indices has shape"),
    ],
)
def test_a_refused_call_writes_nothing(make, settings, changes, error, message):
    sequences = Sequences(make(CPU), CPU)
    qkv, batch = sequences.extend({0: 5}, [1])
    with pytest.raises(error, match=message):
        make(CPU, **settings)(**{"qkv": qkv, "batch": batch, "pool": sequences.pool} | changes)
    assert sequences.pool.data.isnan().all()


@pytest.mark.parametrize(
    ("kind", "names"), [("heads", ["q"]), ("latent", ["q", "k_pe", "absorbed_q", "latent_out"])]
)
def test_the_workspace_holds_aligned_buffers_and_then_the_scratch(kind, names, library_dir):
    sequences = Sequences(layer := LAYERS[kind](CPU), CPU)
    sequences.extend({0: 150, 1: 20})
    step = *sequences.extend({1: 3}, [0]), sequences.pool
    size, slices = layer.workspace_layout(*step, sm=90)
    spans = list(slices.values())
    assert list(slices) == [*names, "scratch"] and size == spans[-1].stop
    assert size == attngen.workspace_size(layer, *step, sm=90)
    assert all(0 <= b.start - a.stop < 256 and b.start % 256 == 0 for a, b in pairwise(spans))
    assert sequences.pool.data.isnan().all()


def test_a_pool_of_several_layers_needs_each_one_s_index():
    sequences = Sequences(layer := heads_layer(CPU), CPU, pool=layer.new_pool(48, 16, layers=2))
    with pytest.raises(ValueError, match="index is needed"):
        sequences.step({0: 5})


@pytest.mark.parametrize("scales", [{}, {"k_scale": ONE}, {"v_scale": ONE}])
def test_an_int8_cache_needs_both_scales(scales):
    with pytest.raises(ValueError, match="int8 needs k_scale and v_scale"):
        Sequences(heads_layer(CPU, kv_dtype=torch.int8, **scales), CPU).step({0: 5})


def test_draft_trees_need_positions_to_rotate():
    tree = {"tree_mask": ints([[0b1], [0b11], [0b101]], CPU)}
    sequences = Sequences(layer := heads_layer(CPU), CPU)
    step = *sequences.extend({}, [0], 3, **tree), sequences.pool
    with pytest.raises(ValueError, match="tree_mask with rope needs the batch's positions"):
        layer(*step)
    assert sequences.pool.data.isnan().all()
    assert replace(layer, rope=None)(*step).isfinite().all()


@pytest.mark.parametrize("compiled", [False, True])
def test_sequences_need_positions_once_keep_has_evicted_tokens(compiled):
    sequences = Sequences(layer := heads_layer(CPU), CPU)
    call = torch.compile(layer.__call__, fullgraph=True, backend="aot_eager", disable=not compiled)
    call(*sequences.extend({0: 20}), sequences.pool, keep=ints([[[0, 19]]], CPU))
    sequences.step({1: 9})  # a whole prompt starts at 0, whatever came before
    for step in (({}, [0]), ({0: 3},)):
        with pytest.raises(ValueError, match="needs positions, since keep"):
            layer(*sequences.extend(*step), sequences.pool)


def test_offsets_that_start_no_page_of_their_pool_give_no_page():
    pool = heads_layer(CPU).new_pool(5, 4, layers=3, secondary_pages=2)
    keys = ints([[5 * 6, 7, 2 * 6 - 2**31, 2**31 - 1, -1, 6]], CPU)
    assert pool.page_table(torch.stack([keys, keys], 1)).tolist() == [[-1, -1, -1, -1, -1, 1]]


@pytest.mark.parametrize("name", ["sources", "targets"])
def test_a_page_past_the_pool_is_not_copied(name):
    pool = heads_layer(CPU).new_pool(3, 4)
    before = pool.data.normal_().clone()
    pages = {"sources": ints([0, 1], CPU), "targets": ints([1, 2], CPU)} | {name: ints([1, 3], CPU)}
    with pytest.raises(ValueError, match=f"{name} must name pages of the pool, which has 3, got 3"):
        pool.copy_pages(**pages)
    assert torch.equal(pool.data, before)
