"""The whole eager path, down to the driver's calls, on CPU tensors that pass for CUDA ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tests.support.fake_gpu import ON_CPU, clean_driver, driver, events, ints, place, zeros  # noqa: F401

import attngen


def paged(q, page=16, dtype=torch.bfloat16, **options):
    cache = zeros(8, page, 2, 128, dtype=dtype)
    arguments = {"page_table": ints([[0, 1, 2], [3, -1, -1]]), "kv_lens": ints([40, 9]), "causal": True}
    return attngen.paged_attention, {"q": q, "k_cache": cache, "v_cache": cache, **arguments, **options}


def dense(q, k, **options):
    return attngen.attention, {"q": q, "k": k, "v": k, **options}


Q, K = zeros(2, 300, 8, 128), zeros(2, 300, 2, 128)
OFFSETS = ints([0, 299, 300])
CALLS = {
    "batched": dense(Q, K, causal=True, return_softmax="lse"),
    "one of everything": dense(Q[:1, :1, :1], K[:1, :1, :1], backend="hopper"),
    "head-major": dense(Q.transpose(1, 2).contiguous().transpose(1, 2), K),
    "broadcast keys": dense(Q, K[:1, :, :1].expand(K.shape)),
    "no keys": dense(Q, K[:, :0]),
    "no queries": dense(Q[:, :0], K),
    "no batch": dense(Q[:0], K[:0]),
    "ragged": dense(Q[0], K[0], cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS),
    "no ragged keys": dense(Q, K[0, :0], cu_seqlens_k=ints([0, 0, 0])),
    "stacked": (attngen.attention_qkv, {"qkv": zeros(2, 300, 3, 4, 128)}),
    "fused": (attngen.attention_qkv, {"qkv": Q[0], "kv_heads": 2, "cu_seqlens": OFFSETS}),
    "contiguous kv": (attngen.attention_kv, {"q": Q, "kv": zeros(2, 300, 2, 2, 128)}),
    "decode": paged(Q[:, :1]),
    "mixed": paged(Q[0], cu_seqlens_q=OFFSETS),
    "fp8": paged(Q, dtype=torch.float8_e4m3fn, out_dtype=torch.float8_e4m3fn),
    "masked": dense(
        Q, K, chunk_size=9, mask=attngen.Mask.from_bool(zeros(2, 1, 300, 300) == 0), bias=zeros(1, 1, 1, 300)
    ),
    "listed": paged(Q, key_blocks=ints([[[2, 0]], [[0, -1]]]), key_block_size=16),
    "wide": dense(*[zeros(2, 300, 2, 512)] * 2),
    "empty page table": paged(Q, page_table=ints([[], []])),
    **{f"pages of {page}": paged(Q, page) for page in (1, 3, 8, 16, 24, 48, 256, 1024)},
}


@pytest.mark.parametrize("case", CALLS)
def test_a_call_launches_and_allocates_what_its_plan_says(case):
    operation, arguments = CALLS[case]
    kernels, size = attngen.explain(operation, **arguments), attngen.workspace_size(operation, **arguments)
    assert driver.fake_take_log() == b""
    assert kernels == attngen.explain(operation, sm=90, **arguments)
    operation(**arguments)
    log = driver.fake_take_log() or b"\n"
    launched = {name.removesuffix("_combine").removesuffix("_sort") for name, *_ in events("launch", log)}
    assert launched == set(kernels)
    assert events("allocate", log) == ([[str(size)]] if size else [])


def test_packed_tensors_are_sliced_as_torch_would():
    def tensor_maps(operation, *args, **options):
        operation(*args, out=Q, **options)
        return events("map")

    stacked, fused = zeros(2, 300, 3, 9, 128)[..., 1:, :], zeros(2, 12, 300, 128).transpose(1, 2)
    expected = tensor_maps(attngen.attention, *stacked.unbind(2))
    assert expected and tensor_maps(attngen.attention_qkv, stacked) == expected
    assert tensor_maps(attngen.attention_kv, stacked[:, :, 0], stacked[:, :, 1:]) == expected
    expected = tensor_maps(attngen.attention, *fused.split([8, 2, 2], 2))
    assert tensor_maps(attngen.attention_qkv, fused, kv_heads=2) == expected


def test_a_kernel_is_loaded_once():
    attngen.attention(Q, K, K)
    driver.fake_take_log()
    attngen.attention(Q, K, K)
    assert events("load") == []


@pytest.mark.parametrize("device", [0, 1])
def test_a_fresh_thread_runs_on_the_tensors_device_and_stream(device):
    out = torch.empty_like(Q)
    place(device, Q, K, out)

    def attend():
        attngen.attention(Q, K, K, out=out)
        return driver.fake_current_device()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(attend).result() == -1  # no context is left current
    assert [where for _, *where in events("launch")] == [[str(device), str(100 + device)]]


@pytest.mark.parametrize(("device", "name"), [(1, "cuda:1"), (ON_CPU, "cpu")])
@pytest.mark.parametrize("argument", ["kv_lens", "workspace"])
def test_mixed_devices_are_refused(argument, device, name):
    stray = ints([1, 1])
    place(device, stray)
    with pytest.raises(ValueError, match=f"{argument} must be on cuda:0 like q, got {name}"):
        attngen.attention(Q, K, K, **{argument: stray})
    assert events("launch") == []


def test_the_callers_workspace_must_suffice():
    operation, arguments = CALLS["decode"]
    size = attngen.workspace_size(operation, **arguments)
    memory = zeros(2 * size + 1, dtype=torch.uint8)
    for workspace, message in [
        (memory[: size - 1], f"must hold {size} bytes for this call, got {size - 1}"),
        (memory[:0], f"must hold {size} bytes for this call, got 0"),
        (memory[1:], "must start at a multiple of 16 bytes"),
        (memory[::2], "must be contiguous"),
    ]:
        with pytest.raises(ValueError, match=f"workspace {message}"):
            operation(**arguments, workspace=workspace)
    assert events("launch") == []
    operation(**arguments, workspace=memory[:size])
    assert events("allocate") == []


def test_inputs_that_require_grad_run_and_backward_names_the_spec_that_trains():
    attngen.attention(Q, K, K)
    out = attngen.attention(Q, K, K.clone().requires_grad_())
    assert len(events("launch")) == 2
    with pytest.raises(attngen.NoKernelError, match="--spec training"):
        out.sum().backward()
