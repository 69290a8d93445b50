"""Views, alignment, cache layouts, and counts and offsets that outgrow 16 or 32 bits."""

import pytest
import torch

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import CACHE_LAYOUTS, Case
from attngen._families.attention.cases.comparison import verify

PAGED = "q_paged_kv"


@pytest.fixture
def huge(cuda):
    """Uninitialised bf16 memory of well over 2^32 elements."""
    size = 2**32 + 2**28
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(cuda)[0] < 3 * size:
        pytest.skip("needs 14 GB of free GPU memory")
    memory = torch.empty(size, dtype=torch.bfloat16, device=cuda)
    yield memory
    memory.untyped_storage().resize_(0)
    torch.cuda.empty_cache()


def every_second(tensor, axis=0):
    """The same values, with a gap after each index of `axis`."""
    return torch.stack([tensor, tensor.flip(axis)], dim=axis + 1).select(axis + 1, 0)


@pytest.mark.parametrize("dim", range(16, 257, 8))
def test_every_head_size(device, backend, dim):
    case = Case(((1, 200), (270, 300)), ragged_q=True, dim=dim, heads=2, kv_heads=1, strided=True)
    verify(Call(case.but(return_softmax="lse", backend=backend), device))


@pytest.mark.parametrize("cache_layout", CACHE_LAYOUTS)
@pytest.mark.parametrize("page_size", [1, 2, 4, 8, 16, 48, 64, 256])
def test_every_page_size_in_every_cache_layout(device, backend, page_size, cache_layout):
    case = Case(((1, 531), (130, 300)), layout=PAGED, ragged_q=True, backend=backend)
    verify(Call(case.but(page_size=page_size, cache_layout=cache_layout), device))


def test_pages_beyond_32_bit_offsets(huge, backend):
    for queries, kv_dtype, page_size in [
        (q, *cache) for q in (1, 90) for cache in (("same", 16), ("fp8", 4))
    ]:
        case = Case(((queries, 100),), layout=PAGED, kv_dtype=kv_dtype, page_size=page_size, backend=backend)
        call = Call(case, huge.device)
        expected = verify(call)[0].clone()
        k, v, table = call.k, call.v, call.options["page_table"]
        pool = huge.view(k.dtype).view(-1, 2, *k.shape[1:])
        for first in (2**31 // pool.stride(0), len(pool) - len(k)):
            pool[first : first + len(k), 0], pool[first : first + len(k), 1] = k, v
            call.k, call.v = pool.unbind(1)
            assert torch.equal(call.run(page_table=table + first)[0], expected), (case, first)


def test_sequences_and_tokens_beyond_32_bit_offsets(huge, backend):
    for queries, axis in [(2, 0), (2, 1), (300, 0), (300, 1)]:
        call = Call(Case(((queries, 300),) * 2, backend=backend), huge.device)
        expected = verify(call)[0].clone()
        views = []
        for index, tensor in enumerate((call.q, call.k, call.v, torch.zeros_like(expected))):
            far = (2**32 // (tensor.shape[axis] - 1) // 2**13 + 1) * 2**13
            strides = (far, 2**13) if axis == 0 else (2**12, far)
            # The four tensors interleave, 1,024 elements each.
            views.append(huge.as_strided(tensor.shape, (*strides, 128, 1), index * 1024).copy_(tensor))
        call.q, call.k, call.v, out = views
        assert torch.equal(call.run(out=out)[0], expected), (queries, axis)


@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": ((1, 3), (1, 0)), "repeat": 35000, "layout": PAGED, "page_size": 4},
        {"lengths": ((1, 3),), "repeat": 70000},
        {"lengths": ((9, 9), (1, 2), *[(0, 1)] * 18), "repeat": 3500, "heads": 32, "ragged_q": True},
        {"lengths": ((1, 2), (0, 1)), "repeat": 35000, "ragged_q": True, "ragged_kv": True, "bounded": False},
        {"lengths": ((2, 3),), "heads": 70000, "kv_heads": 70000},
    ],
    ids=["paged", "batched", "mixed", "unbounded", "heads"],
)
def test_more_sequences_or_heads_than_a_grid_axis_holds(device, backend, shape):
    verify(Call(Case(**{"heads": 2, "kv_heads": 1, "dim": 16, "backend": backend} | shape), device))


def test_more_query_tiles_than_a_grid_axis_holds(cuda, backend):
    v = torch.randn(1, 65600 * 192, 1, 16, dtype=torch.bfloat16, device=cuda)
    assert torch.equal(attngen.attention(torch.zeros_like(v), v, v, window=(0, 0), backend=backend), v)


def test_slices_of_one_fused_tensor(device, backend):
    fused = torch.randn(37, 12, 128, dtype=torch.bfloat16, device=device)
    offsets = torch.tensor([0, 5, 37], dtype=torch.int32, device=device)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True, "backend": backend}
    slices = fused.split([8, 2, 2], dim=1)
    expected = attngen.attention(*(x.contiguous() for x in slices), **options)
    assert torch.equal(attngen.attention(*slices, **options), expected)


@pytest.mark.parametrize("kv_dtype", ["same", "nvfp4"])
def test_every_second_row_views(device, backend, queries, kv_dtype):
    case = Case(((queries, 100), (queries, 333)), layout=PAGED, kv_dtype=kv_dtype, backend=backend)
    call = Call(case.but(cache_scales="sequence", alibi="sequence"), device)
    expected = verify(call)[0].clone()
    call.q, call.k, call.v = every_second(call.q, 1), every_second(call.k), every_second(call.v, 1)
    for name in {"page_table", "alibi_slopes", "k_block_scales", "v_block_scales"} & call.options.keys():
        tensor = call.options[name]
        call.options[name] = every_second(tensor.view(torch.uint8) if "block" in name else tensor)
    scales = {
        "k_scale": every_second(call.options["k_scale"]),
        "v_scale": every_second(call.options["v_scale"], 1),
    }
    assert torch.equal(call.run(out=every_second(torch.zeros_like(expected), 1), **scales)[0], expected)


def test_head_major_broadcast_and_size_1_axes(device, backend, queries):
    call = Call(Case(((queries, 200),) * 3, kv_heads=1, backend=backend), device)
    call.q = call.q.transpose(1, 2).contiguous().transpose(1, 2)
    call.k, call.v = (x.as_strided(x.shape, (0, x.stride(1), 3, 1)) for x in (call.k, call.v))
    verify(call)


@pytest.mark.parametrize("fault", ["base", "pitch"])
@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_misaligned_views_are_refused(cuda, name, fault):
    call = Call(Case(((20, 20),)), cuda)
    arguments = {"q": call.q, "k": call.k, "v": call.v, "out": call.options["out"]}
    shape = arguments[name].shape
    if fault == "base":
        arguments[name] = call.q.new_zeros(shape.numel() + 1)[1:].view(shape)
    else:
        arguments[name] = call.q.new_zeros(*shape[:-1], 129)[..., :128]
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        attngen.attention(**arguments)
    verify(call)


@pytest.mark.parametrize("move", [torch.Tensor.long, torch.Tensor.cpu], ids=["int64", "cpu"])
def test_indices_must_be_int32_on_the_device(cuda, move):
    case = Case(((2, 40), (1, 7)), ragged_q=True, padded=True)
    for variant in (case.but(ragged_kv=True), case.but(layout=PAGED, tree_words=1, beams=2)):
        call = Call(variant, cuda)
        for name, value in call.options.items():
            if isinstance(value, torch.Tensor) and value.dtype == torch.int32:
                with pytest.raises(ValueError, match=name):
                    call.run(**{name: move(value)})
        verify(call)


@pytest.mark.parametrize(("batch", "keys"), [(1, 3000), (129, 300), (600, 40)])
def test_the_advertised_workspace_is_enough_and_a_byte_less_is_refused(cuda, batch, keys):
    call = Call(Case(((1, keys),), repeat=batch, layout=PAGED, heads=64, kv_heads=4, dim=256), cuda)
    verify(call)
    if size := call.workspace_size():
        with pytest.raises(ValueError, match="workspace"):
            call.run(workspace=torch.empty(size - 1, dtype=torch.uint8, device=cuda))
        assert call.options["out"].isnan().all()


@pytest.mark.parametrize("lengths", [((1, 9000),), ((1, 3000), (300, 700), (4, 50))], ids=["decode", "mixed"])
def test_a_workspace_may_hold_anything(cuda, backend, lengths):
    call = Call(Case(lengths, layout=PAGED, ragged_q=True, backend=backend), cuda)
    expected = verify(call)[0].clone()
    noise = torch.randint(256, (call.workspace_size() + 16,), dtype=torch.uint8, device=cuda)
    for workspace in (torch.zeros_like(noise), noise, noise):  # the last holds what a call left behind
        assert torch.equal(call.run(workspace=workspace)[0], expected)
