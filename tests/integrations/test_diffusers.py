"""Small random Wan and Flux transformers, against their own attention."""

import copy
from unittest import mock

import pytest
import torch

import attngen.integrations

diffusers = pytest.importorskip("diffusers")

LAYERS = 2


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 32, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=64, num_layers=LAYERS, rope_max_seq_len=16, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 4, 3, 8, 12), "encoder_hidden_states": torch.randn(2, 11, 16)}
    return model, inputs | {"timestep": torch.tensor([10, 500])}


def flux():
    sizes = {
        "in_channels": 4,
        "joint_attention_dim": 16,
        "pooled_projection_dim": 16,
        "axes_dims_rope": (8, 28, 28),
    }
    model = diffusers.FluxTransformer2DModel(
        num_attention_heads=2, attention_head_dim=64, num_layers=LAYERS, num_single_layers=LAYERS, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 70, 4), "encoder_hidden_states": torch.randn(2, 11, 16)}
    inputs |= {"img_ids": torch.randint(9, (70, 3)), "txt_ids": torch.zeros(11, 3, dtype=torch.int64)}
    return model, inputs | {"pooled_projections": torch.randn(2, 16), "timestep": torch.tensor([0.25, 0.5])}


@torch.no_grad()
def output(model, inputs, backend, dtype, device):
    model = copy.deepcopy(model).eval().to(device)
    torch.nn.Module.to(model, dtype)  # Diffusers' own warns of modules that it would keep in float32
    model.set_attention_backend(backend)
    given = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    with mock.patch.object(attngen, "attention", wraps=attngen.attention) as attention:
        result = model(**given).sample.float()
    assert attention.call_count == 2 * LAYERS * (backend == "attngen")
    return result


@pytest.fixture(params=[wan, flux])
def case(request):
    attngen.integrations.diffusers.register()
    torch.manual_seed(0)
    return request.param()


def test_the_cpu_path_gives_the_models_own_result(case):
    ours, theirs = (output(*case, backend, torch.float32, "cpu") for backend in ("attngen", "native"))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def test_the_kernels_lose_at_most_twice_what_its_own_attention_does(case, device):
    exact = output(*case, "native", torch.float32, device)
    ours, theirs = (output(*case, backend, torch.bfloat16, device) for backend in ("attngen", "native"))
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_a_mask_of_two_axes_is_for_each_sequences_keys():
    from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

    attngen.integrations.diffusers.register()
    tensors, mask = torch.randn(3, 5, 5, 2, 16), torch.ones(5, 5).tril().bool()
    with attention_backend("attngen"):
        found = dispatch_attention_fn(*tensors, mask)
    torch.testing.assert_close(found, dispatch_attention_fn(*tensors, mask))
