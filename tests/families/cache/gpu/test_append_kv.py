import pytest
import torch

import attngen
from attngen import reference
from attngen._core import operation
from attngen._core.formats import quantize
from attngen._core.verifying.twins import expect_same_bytes
from attngen._families.cache.cases.append_kv import AppendCase

FP8 = torch.float8_e4m3fn


def check_changed(case, change, device):
    def arguments(arena):
        return change(case.arguments(arena), arena)

    expect_same_bytes(case, arguments, attngen.append_kv, reference.append_kv, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("cache_dtype", [FP8, torch.float8_e5m2, torch.int8, torch.uint8], ids=str)
def test_every_16_bit_value_is_quantised_as_by_the_reference(device, dtype, cache_dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values.masked_fill(values.isnan(), 0).view(16, 32, 128).transpose(0, 1).reshape(1, 256, 2, 128)
    mixed = values.flatten()[torch.randperm(2**16)].view(values.shape).clamp(-9, 9)
    wanted = [quantize(x, cache_dtype) for x in (values, mixed)]
    caches = [torch.zeros_like(stored, device=device) for stored, _ in wanted]
    blocks = [None if scales is None else torch.zeros_like(scales, device=device) for _, scales in wanted]
    slots = torch.arange(256, device=device)[None]
    one = torch.ones((), device=device) if cache_dtype == torch.int8 else None
    attngen.append_kv(
        values.to(device),
        mixed.to(device),
        *caches,
        slot_mapping=slots,
        k_scale=one,
        v_scale=one,
        k_block_scales=blocks[0],
        v_block_scales=blocks[1],
    )
    for found, expected in zip(zip(caches, blocks, strict=True), wanted, strict=True):
        for got, right in zip(found, expected, strict=True):
            assert right is None or torch.equal(got.cpu().view(torch.uint8), right.view(torch.uint8))


@pytest.mark.parametrize("fp8_dtype", [FP8, torch.float8_e5m2], ids=str)
def test_a_nan_shows_in_an_fp8_value_and_in_an_nvfp4_block_scale(device, fp8_dtype):
    k = torch.ones(1, 1, 32, dtype=torch.bfloat16, device=device)
    k[..., 9] = torch.nan
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    fp8 = torch.zeros(2, 1, 1, 1, 32, device=device).to(fp8_dtype)
    attngen.append_kv(k, k, *fp8, slot_mapping=slots)
    assert torch.equal(fp8[0, 0].float().isnan(), k.isnan())
    fp4 = torch.zeros(2, 1, 1, 1, 16, dtype=torch.uint8, device=device)
    blocks = torch.zeros(2, 1, 1, 1, 2, device=device).to(FP8)
    attngen.append_kv(k, k, *fp4, slot_mapping=slots, k_block_scales=blocks[0], v_block_scales=blocks[1])
    assert blocks[0].float().isnan().flatten().tolist() == [True, False]


@pytest.mark.parametrize("dims", [(8, 8), (80, 80), (128, 128), (256, 256), (512, 512), (72, 400)], ids=str)
@pytest.mark.parametrize("norm", ["plain", "narrow", "float32"])
def test_norms_give_the_bits_of_the_reference(device, norm, dims):
    AppendCase(heads=(9, 3), dims=dims, norm=norm, norm_v=True).check(device)


def test_a_nan_spoils_the_norm_of_its_own_head_alone(device):
    q = torch.ones(1, 9, 80, dtype=torch.float16, device=device)
    q[0, 4, 79] = torch.nan
    k, caches = torch.ones_like(q[:, :1]), q.new_zeros(2, 1, 1, 1, 80)
    attngen.append_kv(k, k, *caches, slot_mapping=torch.arange(1, device=device), q=q, norm_eps=3.0)
    assert q[0, 4].isnan().all()
    assert q[0, :4].eq(0.5).all()
    assert q[0, 5:].eq(0.5).all()


def test_channels_past_the_rotary_ones_keep_their_bits(device):
    x = torch.full((3, 2, 64), torch.inf, dtype=torch.float16, device=device)
    x[..., :20] = 1
    rope = attngen.rope.plain(20, 9, device=device)
    out = attngen.rope.rotate(x, rope, torch.tensor([0, 4, 8], device=device))
    assert out[..., :20].isfinite().all()
    assert torch.equal(out[..., 20:], x[..., 20:])


@pytest.mark.parametrize("positions", ["int32", "mrope_interleaved"])
@pytest.mark.parametrize("layout", ["batched", "ragged"])
def test_rotate_alone(device, layout, positions):
    case = AppendCase(layout=layout, positions=positions, queries="out", rotary_share=0.5)

    def arguments(arena):
        given = case.arguments(arena)
        options = {name: value for name, value in given.items() if "rope" in name}
        return options | {"x": given["q"], "out": given["q_out"], "positions": given["positions"]}

    expect_same_bytes(case, arguments, attngen.rope.rotate, reference.rope.rotate, device)


def test_one_call_that_laps_a_ring_many_times_leaves_the_last_tokens(device):
    tokens = torch.arange(2000, dtype=torch.float16, device=device)
    k = tokens.view(1, -1, 1, 1).repeat(1, 1, 1, 8)
    caches = torch.zeros(2, 1, 8, 1, 8, dtype=torch.float16, device=device)
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[0]], [2000]))
    attngen.append_kv(k, k, *caches, table, lengths, kept_tokens=2, ring_size=7)
    assert caches[:, 0, :, 0, 0].tolist() == [[0, 1, 1997, 1998, 1999, 1995, 1996, 0]] * 2


def test_more_sequences_than_two_rounds_of_search_or_a_grid_axis_hold(device):
    AppendCase(lengths=(1, 0, 0, 0, 0, 0, 2) * 9500, heads=(1, 1), dims=(8, 8), addressing="ring").check(
        device
    )


@pytest.mark.parametrize("lengths", [(0,), (0, 0, 0)])
@pytest.mark.parametrize("layout", ["batched", "ragged"])
def test_no_tokens_write_nothing(device, layout, lengths):
    AppendCase(lengths=lengths, layout=layout).check(device)


def test_axes_of_size_1_may_have_odd_strides(device):
    def with_odd_strides(arguments, _):
        for name in ("q", "k", "v"):
            arguments[name] = arguments[name].as_strided((1, 1, 1, 128), (3, 5, 7, 1))
        return arguments

    check_changed(AppendCase(lengths=(1,), layout="batched", heads=(1, 1)), with_odd_strides, device)


@pytest.mark.parametrize("addressing", ["page_table", "slot_mapping"])
def test_offsets_past_32_bits(cuda, addressing):
    pages, page_size = 135_000, 128  # 4.3e9 elements
    cache = torch.empty(pages, page_size, 2, 128, dtype=torch.int8, device=cuda)
    ends = [0, 1, pages - 2, pages - 1]
    cache[ends] = 0
    k_cache, v_cache = cache.split(1, dim=2)
    k, v = (40 * torch.randn(2, 1, 200, 1, 128, device=cuda)).bfloat16().expand(2, 2, -1, -1, -1)
    table = torch.tensor(ends, dtype=torch.int32, device=cuda).view(2, 2)
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.ones((), device=cuda))
    if addressing == "page_table":
        attngen.append_kv(
            k, v, k_cache, v_cache, table, torch.full_like(table[:, 0], 200).contiguous(), **scales
        )
    else:
        slots = table[:, :1] * page_size + torch.arange(200, device=cuda)
        attngen.append_kv(k, v, k_cache, v_cache, slot_mapping=slots, **scales)
    assert torch.equal(k_cache[:2].flatten(0, 1)[:200], k[0].float().round().clamp(-127, 127).to(torch.int8))
    assert torch.equal(cache[-2:], cache[:2])

    accepted = torch.tensor([[150, 151]] * 2, dtype=torch.int32, device=cuda)
    attngen.move_kv(cache, table, torch.zeros_like(table[:, 0]).contiguous(), accepted)
    assert torch.equal(cache[-2, :2], cache[-1, 22:24])
    assert torch.equal(cache[-2:], cache[:2])


def test_writes_over_the_calls_other_tensors_are_refused(device):
    x = torch.zeros(5, 2, 16, dtype=torch.float16, device=device)
    pool = torch.zeros(3, 2, 4, 2, 16, dtype=torch.float16, device=device)
    slots, rope = torch.arange(4, device=device), attngen.rope.plain(16, 4, device=device)
    call = {"k": x[:4].clone(), "v": x[:4].clone(), "k_cache": pool[:, 0], "v_cache": pool[:, 1], "q": x[:4]}
    call |= {"slot_mapping": slots, "positions": slots, "rope": rope}
    attngen.append_kv(**call, q_out=x[:4])
    for change in (
        {"k": x[1:]},
        {"q_out": x[1:]},
        {"q_out": call["v"]},
        {"v_cache": pool[:, 0]},
        {"v": pool[1, 0]},
        {"q": pool[1, 1]},
    ):
        with pytest.raises(ValueError, match="must not overlap"):
            attngen.append_kv(**call | change)
    attngen.rope.rotate(x[:4], rope, slots, out=x[:4])
    with pytest.raises(ValueError, match="must not overlap"):
        attngen.rope.rotate(x[:4], rope, slots, out=x[1:])


def test_attngen_check_passes_a_right_call(device, monkeypatch):
    monkeypatch.setattr(operation, "CHECK_VALUES", True)
    AppendCase(kv_dtype="fp8", scales="head", addressing="ring").check(device)
    AppendCase(layout="batched", addressing="slots64", positions="mrope").check(device)
