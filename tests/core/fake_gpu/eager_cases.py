"""The binding's quick way to launch must do what the general way does."""

import sys

import pytest
import torch
from tests.support.fake_gpu import clean_driver, driver, events, ints, zeros  # noqa: F401

import attngen
from attngen._core.operation import Operator
from attngen._families.mla.operation import MLA
from attngen.compat import flash_mla

Q, CACHE = zeros(2, 3, 16, 576), zeros(4, 64, 1, 576)
TABLE, LENGTHS = ints([[0, 1], [2, 3]]), ints([90, 70])
LISTS = ints([[[*range(64)]]] * 3)


def decode(q=Q, **options):
    return attngen.mla.decode(q, CACHE, TABLE, LENGTHS, **{"scale": 0.1, "causal": True} | options)


CALLS = {
    "decode": decode,
    "parameter": lambda: decode(sinks=torch.nn.Parameter(torch.zeros(16), requires_grad=False)),
    "dense": lambda: flash_mla.flash_mla_with_kvcache(
        Q, CACHE, TABLE, LENGTHS, 512, *flash_mla.get_mla_metadata()
    ),
    "sparse": lambda: flash_mla.flash_mla_sparse_fwd(Q[0], CACHE[0], LISTS, 0.1),
}


def decline(monkeypatch):
    monkeypatch.setattr(Operator, "_launch_eagerly", property(lambda _: lambda *call: False))


@pytest.mark.parametrize("name", CALLS)
def test_usual_calls_go_the_quick_way_and_launch_the_same(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Operator, "_launch")
        CALLS[name]()
    quick = events("launch")
    decline(monkeypatch)
    CALLS[name]()
    assert quick and events("launch") == quick


@pytest.mark.parametrize("declines", [False, True])
def test_a_view_has_the_shape_and_strides_of_torchs(declines, monkeypatch):
    if declines:
        decline(monkeypatch)
    call = {"q": Q[0], "cache": CACHE[0], "out": zeros(3, 16, 512), "scale": 0.1}
    lse = zeros(16, 3, dtype=torch.float32)
    MLA.run(call | {"indices.squeeze(-2)": LISTS, "lse.mT": lse})
    assert lse._version == 1
    with pytest.raises(ValueError, match=r"lse must have .* got \[16, 3\]"):
        MLA.run(call | {"indices.squeeze(-2)": LISTS, "lse.mT": lse.mT})
    with pytest.raises(ValueError, match=r"indices must have .* got \[3, 2, 64\]"):
        MLA.run(call | {"indices.squeeze(-2)": LISTS.expand(3, 2, 64)})
    with pytest.raises(ValueError, match=r"indices must .* stride"):
        MLA.run(call | {"indices.squeeze(-2)": LISTS[..., ::2]})


def test_only_what_the_caller_gave_to_be_written_gets_a_new_version():
    out, q_pe, rotated = zeros(2, 3, 16, 512), zeros(2, 3, 16, 64), zeros(2, 3, 16, 64)
    assert (decode()._version, decode(out=out)._version, Q._version) == (0, 1, 0)
    new = zeros(2, 3, 512), zeros(2, 3, 64), zeros(4, 64, 1, 576), TABLE, LENGTHS
    attngen.mla.append(*new, rope=(zeros(128, 32),) * 2, q_pe=q_pe, q_pe_out=rotated)
    assert (q_pe._version, rotated._version) == (0, 1)
    attngen.mla.append(*new, rope=(zeros(128, 32),) * 2, q_pe=q_pe, q_pe_out=None)
    assert (q_pe._version, new[2]._version) == (1, 2)


def test_a_gradient_is_tracked_only_where_torch_would():
    q = Q.clone().requires_grad_()
    assert decode(q).requires_grad
    with torch.no_grad():
        assert not decode(q).requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": torch.tensor(0.1)}, "scale must be a float, got a tensor"),
        ({"scale": "0.1"}, "scale must be a float, got str"),
        ({"scale": True}, "scale must be a float, got bool"),
        ({"sinks": 1.0}, "sinks must be a tensor, got float"),
    ],
)
def test_a_value_of_another_type_is_refused_by_name(options, message):
    with pytest.raises(TypeError, match=message):
        decode(**options)
    assert not events("launch")


def test_no_reference_is_kept_or_lost():
    out, watched = zeros(2, 3, 16, 512), (Q, CACHE, torch.Tensor)
    decode(out=out)
    before = [sys.getrefcount(x) for x in (out, *watched)]
    for _ in range(5):
        decode(out=out)
        with pytest.raises(ValueError, match="scale"):
            decode(out=out, scale=-1.0)
    assert [sys.getrefcount(x) for x in (out, *watched)] == before


def test_the_default_stream_keeps_the_workspace_of_a_decode_step():
    driver.fake_use_default_stream(True)
    decode(Q[:, :1])
    driver.fake_take_log()
    decode(Q[:, :1])
    log = driver.fake_take_log()
    assert events("launch", log) and not events("allocate", log)
