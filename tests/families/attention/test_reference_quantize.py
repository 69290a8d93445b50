"""The quantised formats, against values worked out on paper."""

import math

import torch

from attngen._core.formats import dequantize, quantize_fp8, quantize_int8, quantize_nvfp4


def test_fp8_rounds_ties_to_even_and_saturates():
    real = torch.tensor([34, 38, 1e9, -math.inf, 2**-9, 3 * 2**-9])
    assert quantize_fp8(real, torch.tensor(2.0)).float().tolist() == [16, 20, 448, -448, 0, 2**-8]


def test_int8_rounds_ties_to_even_and_stays_symmetric():
    real = torch.tensor([0.25, 0.75, -1.25, 64, -64, math.nan])
    assert quantize_int8(real, torch.tensor(0.5)).tolist() == [0, 2, -2, 127, -127, 0]


def test_nvfp4_rounds_ties_to_even_and_packs_even_channels_low():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    codes, block_scales = quantize_nvfp4(4 * torch.tensor(ties + [-x for x in ties]), torch.tensor(2.0))
    assert block_scales.float().tolist() == [2]
    assert codes.tolist() == [0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]
    rounded = [0, 4, 4, 8, 8, 16, 16, 24]
    assert dequantize(codes, torch.tensor(2.0), block_scales).tolist() == rounded + [-x for x in rounded]


def test_nvfp4_blocks_that_underflow_or_overflow():
    codes, block_scales = quantize_nvfp4(torch.tensor([-1e-6] * 16 + [1e6] * 16))
    assert block_scales.float().tolist() == [0, 448]
    assert codes.tolist() == [0] * 8 + [0x77] * 8
