"""The host's time for a drop-in, beside its original's."""

from importlib import import_module

import pytest
import torch
from tests.integrations.compat.host_time import CALLS, Tensors, microseconds


@pytest.mark.timed
@pytest.mark.parametrize("name", CALLS)
def test_a_drop_in_takes_at_most_seven_tenths_of_its_original_s_time(cuda, name):
    card = torch.cuda.get_device_properties(cuda)
    if card.major != 9:
        pytest.skip("the originals are built for Hopper")
    original, drop_in, make = CALLS[name]
    modules = pytest.importorskip(original, exc_type=ImportError), import_module(drop_in)
    made = Tensors(cuda, card.multi_processor_count)
    theirs, ours = microseconds(*(make(module, made) for module in modules))
    assert ours <= 0.7 * theirs
