import pytest
from tests.support.gpu import RUNS_KERNELS, card_kernels


@pytest.fixture(params=["hopper", "portable"])
def backend(request, device):
    """Each back end of the chunked kernel on this card."""
    wanted = "linear", request.param
    if RUNS_KERNELS and all((k["family"], k["backend"]) != wanted for k in card_kernels(request.config)):
        pytest.skip(f"the library has no {request.param} kernel for this card")
    return request.param
