"""What every launch owes its caller, and calls of several launches, on the fake driver."""

import ctypes
import struct
from dataclasses import replace

import pytest
import torch
from tests.integrations.compat import host_time
from tests.support.fake_gpu import clean_driver, driver, events, ints, zeros  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode

import attngen
from attngen._core import operation
from attngen._core.several_launches import later, several_launches
from attngen._layer import batch
from attngen.compat import flash_attn_interface, flash_mla
from attngen.compat.flash_attn import flash_attn_with_kvcache

LAYER = attngen.AttentionLayer(heads=8, kv_heads=2, head_dim=128, rope=attngen.rope.plain(128, 64))
POOL = LAYER.new_pool(8, 16)
BATCH = attngen.Batch(ints([[0, 1], [2, 3]]), ints([20, 9]), cu_seqlens_q=ints([0, 5]), prompt_tokens=5)
QKV = zeros(6, 12 * 128)
Q, K, V = zeros(2, 1, 8, 128), zeros(2, 1, 2, 128), zeros(2, 1, 2, 128)
CACHES = zeros(2, 64, 2, 128), zeros(2, 64, 2, 128)
LATENT = attngen.AttentionLayer(
    heads=4, head_dim=192, latent_dim=512, up_projection=zeros(4 * 256, 512), rope=attngen.rope.plain(64, 64)
)
LATENT_STEP = zeros(6, sum(LATENT.qkv_widths)), BATCH, LATENT.new_pool(8, 16)
PROMPT_STEP = LATENT_STEP[0], attngen.Batch.from_lengths(ints([[0, 1]]), [20], [6]), LATENT_STEP[2]
CALLS = {
    "latent layer": lambda scale=None: replace(LATENT, scale=scale)(*LATENT_STEP, return_softmax="lse"),
    "latent prompt": lambda scale=None: replace(LATENT, scale=scale)(*PROMPT_STEP),
    "layer": lambda scale=None: replace(LAYER, scale=scale)(QKV, BATCH, POOL),
    "kvcache": lambda scale=None: flash_attn_with_kvcache(
        Q, *CACHES, K, V, cache_seqlens=ints([3, 9]), softmax_scale=scale
    ),
}


@pytest.fixture(autouse=True)
def never_capturing(monkeypatch):
    for module in (operation, batch):
        monkeypatch.setattr(module, "is_capturing", lambda device: False)


def report():
    """Leaves what a kernel would: the first demand, for request 1."""
    driver.fake_latest_mailbox.restype = ctypes.c_void_p
    page = struct.pack("I12xHBBiq", 1, 1, 0, 0, 1, 99)
    ctypes.memmove(driver.fake_latest_mailbox(), page, len(page))


def launches(call):
    driver.fake_take_log()
    call()
    return events("launch")


@pytest.mark.parametrize("name", CALLS)
def test_what_attention_refuses_launches_no_append(name):
    with pytest.raises(ValueError, match="scale"):
        CALLS[name](scale=-1.0)
    assert events("launch") == []
    assert launches(CALLS[name])[0][0].startswith(("append_kv", "mla_cache"))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.that_compute = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            self.that_compute.append(operator.name())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", [name for name in host_time.CALLS if "logits" not in name])
def test_a_drop_in_s_usual_call_launches_no_kernel_of_torch(name):
    module = flash_mla if "MLA" in name else flash_attn_interface
    call = host_time.CALLS[name][-1](module, host_time.Tensors("cpu", 132))
    with Operators() as operators:
        assert launches(call)
    assert operators.that_compute == []


def test_copy_pages_has_a_kernel_look_at_both_lists():
    assert len(launches(lambda: POOL.copy_pages(ints([0, 1]), ints([2, -1]).long()))) == 2


def test_a_short_workspace_launches_nothing():
    size, slices = LAYER.workspace_layout(QKV, BATCH, POOL)
    assert slices["scratch"].start < size
    with pytest.raises(ValueError, match="workspace must hold"):
        LAYER(QKV, BATCH, POOL, workspace=zeros(size - 1, dtype=torch.uint8))
    assert events("launch") == []


@pytest.mark.parametrize("name", CALLS)
def test_an_earlier_report_comes_before_the_first_launch(name):
    expected = launches(CALLS[name])
    report()
    with pytest.raises(attngen.BadValueError, match="99 for request 1"):
        CALLS[name]()
    assert events("launch") == []

    found = []
    report()
    attngen.on_bad_value(found.append)
    try:
        assert launches(CALLS[name]) == expected and len(found) == 1
    finally:
        attngen.on_bad_value(None)


def test_a_drop_in_lets_a_handler_s_own_error_through():
    CALLS["kvcache"]()
    report()
    attngen.on_bad_value(lambda error: int("no number"))
    try:
        with pytest.raises(ValueError, match="no number"):
            CALLS["kvcache"]()
    finally:
        attngen.on_bad_value(None)


def test_an_earlier_report_comes_before_leading_work_of_torch():
    done = []
    attngen.attention(Q, K, V)
    report()
    with pytest.raises(attngen.BadValueError):
        several_launches(lambda: (later(lambda: done.append(True)), attngen.attention(Q, K, V)))()
    assert not done


@pytest.mark.parametrize("waits", [False, True])
def test_a_report_between_two_launches_waits_for_the_last(monkeypatch, waits):
    def twice(between):
        attngen.attention(Q, K, V)
        later(between)
        attngen.attention(Q, K, V)

    expected = launches(lambda: twice(list))
    monkeypatch.setattr(operation, "CHECK_VALUES", waits)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: torch.Stream("cpu"))
    with pytest.raises(attngen.BadValueError):
        several_launches(twice)(report)
        assert not waits
        attngen.check(wait=False)
    assert events("launch") == expected


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_write_raises_the_tensor_s_version(mode):
    q, out, table, lengths = Q.clone(), Q.clone(), ints([[0], [1]]), ints([1, 1])
    for _ in range(2):  # the first call of an operation takes another route
        saved = (q * torch.ones((), requires_grad=True)).sum()
        before = [tensor._version for tensor in (*CACHES, out, K)]
        with mode():
            attngen.append_kv(K, V, *CACHES, table, lengths, q=q, rope=LAYER.rope)
            attngen.move_kv([CACHES[0]], table, lengths, ints([[1], [1]]))
            attngen.attention(Q, K, V, out=out)
        raised = [
            tensor._version - version for tensor, version in zip((*CACHES, out, K), before, strict=True)
        ]
        assert raised == [2, 1, 1, 0]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()


def test_queries_that_are_only_read_keep_their_version():
    q, q_out = Q.clone(), Q.clone()
    attngen.append_kv(K, V, *CACHES, ints([[0], [1]]), ints([1, 1]), q=q, q_out=q_out, rope=LAYER.rope)
    assert (q._version, q_out._version) == (0, 1)


def test_tensors_of_inference_mode_have_no_version_to_raise():
    with torch.inference_mode():
        assert len(launches(lambda: attngen.attention(Q, K, V, out=Q.clone()))) == 1
