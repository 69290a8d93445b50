"""Decode's products with quantised keys and values, run on a model of a warp."""

import ctypes
from pathlib import Path

import pytest
import torch
from tests.support.probes import load_probe

ROWS, KEYS = 32, 16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BYTES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder = Path(__file__).parent / "probe"
    library = load_probe(folder / "probe.cpp", tmp_path_factory, "-std=c++20", f"-iquote{folder}")
    library.multiply.restype = ctypes.c_bool
    return library


def finite_codes(dtype, columns):
    """Every one, as far as there is room."""
    codes = (torch.randperm(KEYS * columns) % 256).to(torch.uint8).view(KEYS, columns)
    return codes * codes.view(dtype).float().isfinite()


def stored_rows(cache, channels):
    scales = finite_codes(BYTES["e4m3"], 16)[:, : channels // 16].contiguous()
    if cache != "nvfp4":
        codes = finite_codes(BYTES[cache], channels)
        return codes, scales, codes.view(BYTES[cache]).double()
    codes = finite_codes(torch.uint8, channels // 2)
    values = E2M1[torch.stack([codes % 16, codes // 16], -1).flatten(1).long()]
    return codes, scales, values * scales.view(BYTES["e4m3"]).double().repeat_interleave(16, 1)


@pytest.mark.parametrize("channels", [32, 64, 128, 256])
@pytest.mark.parametrize("cache", [*BYTES, "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_are_those_of_the_exactly_widened_rows(probe, dtype, cache, channels):
    torch.manual_seed(channels)
    codes, scales, values = stored_rows(cache, channels)
    queries = torch.randn(ROWS, channels).to(dtype)
    weights = torch.cat([torch.eye(KEYS), torch.rand(KEYS, KEYS)]).to(dtype)
    scores, output = torch.empty(ROWS, KEYS), torch.empty(ROWS, channels)
    pointers = (ctypes.c_void_p(t.data_ptr()) for t in (queries, weights, codes, scales, scores, output))

    has_bank_conflict = probe.multiply(dtype == torch.float16, cache.encode(), channels, *pointers)

    assert not has_bank_conflict
    assert torch.equal(output[:KEYS].double(), values)
    for result, left, right in ((scores, queries.double(), values.T), (output, weights.double(), values)):
        assert ((result - left @ right).abs() <= 1e-6 * (left.abs() @ right.abs())).all()
