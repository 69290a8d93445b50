import ctypes

import pytest
import torch
from tests.support.probes import load_probe


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """Calls a function of agenda_probe.cpp with ints and tensors."""
    library = load_probe("families/attention/agenda/agenda_probe.cpp", tmp_path_factory, "-O1")

    def call(name, *arguments):
        return getattr(library, name)(
            *(ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in arguments)
        )

    return call
