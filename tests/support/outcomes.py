"""What a call with one bad value leaves behind: a report on a GPU, and a refusal with no write on the CPU."""

import pytest
import torch
from tests.support.bad_values import SEEDS, Bands, assert_reported, guarded_call, outside, same_bits

each_seed = pytest.mark.parametrize("seed", SEEDS)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def one_of(*values):
    return lambda rng: rng.choice(values)


def not_in(low, end):
    return lambda rng: outside(rng, low, end)


def tensors_in(arguments):
    return {name: value.cpu() for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def outcome(device, call, arguments):
    """The tensors after the call, with any that it returns by name, and what it reported."""
    returned, placed, reports = guarded_call(device, call, arguments)
    return tensors_in(placed | (returned or {})), reports


def clean_outcome(device, call, arguments):
    found, reports = outcome(device, call, arguments)
    assert reports == []
    return found


def bad_outcome(device, call, arguments, argument):
    """The CPU path refuses, and then there is no outcome."""
    if device.type == "cuda":
        return outcome(device, call, arguments)
    placed = Bands(device).place(arguments)
    with pytest.raises(ValueError, match=argument):
        call(**placed)
    assert all(same_bits(placed[name], before) for name, before in tensors_in(arguments).items())
    return None, None


def spoil(arguments, fault, request, rng):
    name, place, draw = fault
    value = draw(rng)
    arguments[name] = arguments[name].clone()
    arguments[name][request][place] = value
    return value


def spoiled_outcome(device, call, arguments, fault, request, rng, argument=None):
    arguments, argument = dict(arguments), argument or fault[0]
    value = spoil(arguments, fault, request, rng)
    found, reports = bad_outcome(device, call, arguments, argument)
    if found:
        assert_reported(reports, argument, request, value)
    return found


def assert_others_same(found, clean, names, *spoiled):
    for name in names:
        others = [index for index in range(len(clean[name])) if index not in spoiled]
        assert same_bits(found[name][others], clean[name][others]), name


def assert_unchanged(found, given, names, request):
    for name in names:
        assert same_bits(found[name][request, None], given[name][request, None]), name


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
