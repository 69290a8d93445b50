"""One encoder and one decoder layer of a trained T5, against what Transformers computes in float32."""

import pytest
import torch
from tests.support import t5_layers

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def test_the_encoder_layer(device, backend, dtype):
    t5_layers.check("encoder", device, dtype, backend=backend)


@pytest.mark.parametrize("kind", ["decoder", "cross"])
@pytest.mark.parametrize("last", [1, None], ids=["one step", "all tokens"])
def test_the_decoder_layer(device, backend, dtype, kind, last):
    t5_layers.check(kind, device, dtype, last, backend=backend)
