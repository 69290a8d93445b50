"""Reports of bad values, contexts with a part of a card, and overlapping tensors, on the fake driver."""

import ctypes
import itertools
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.support.fake_gpu import clean_driver, driver, events, ints, zeros  # noqa: F401

import attngen
from attngen._core.overlap import overlap

Q, K = zeros(1, 4, 8, 128), zeros(1, 4, 2, 128)
PAGE_TABLE_DEMAND = 1

driver.fake_latest_mailbox.restype = ctypes.c_void_p


@pytest.fixture
def card():
    yield driver.fake_reset
    driver.fake_reset(132, 8)


def report(slot, request, value):
    """As a kernel would, in the first operation that this process ran."""
    mailbox = driver.fake_latest_mailbox()
    ctypes.memmove(
        mailbox + 16 * (1 + slot), struct.pack("HBBiq", PAGE_TABLE_DEMAND, 0, 0, request, value), 16
    )
    ctypes.memmove(mailbox, struct.pack("I", 1), 4)


def test_a_report_stops_one_call(card):
    card(132, 8)
    attngen.attention(Q, K, K)
    driver.fake_take_log()
    report(0, 5, -(2**40))
    report(1, 2, 7)
    with pytest.raises(
        attngen.BadValueError, match=r"^page_table .*, got 7 for request 2 .*1 more"
    ) as caught:
        attngen.attention(Q, K, K)
    assert [(error.request, error.value) for error in caught.value.others] == [(5, -(2**40))]
    assert not events("launch")
    attngen.attention(Q, K, K)
    assert events("launch")


def test_a_handler_lets_the_call_go_on(card):
    card(132, 8)
    attngen.attention(Q, K, K)
    driver.fake_take_log()
    seen = []
    attngen.on_bad_value(seen.append)
    report(0, -1, 3)
    attngen.attention(Q, K, K)
    attngen.on_bad_value(None)
    assert [(error.argument, error.request) for error in seen] == [("page_table", None)]
    assert events("launch")
    attngen.check(wait=False)


def test_a_context_that_was_reset_gets_a_mailbox_of_its_own(card):
    attngen.attention(Q, K, K)
    earlier = driver.fake_latest_mailbox()
    card(132, 8)
    attngen.attention(Q, K, K)
    assert driver.fake_latest_mailbox() != earlier


@pytest.mark.parametrize(("multiprocessors", "cluster"), [(114, 8), (78, 8), (16, 8), (4, 2), (1, 1)])
def test_a_plan_by_sm_holds_for_any_card(card, multiprocessors, cluster):
    card(multiprocessors, cluster)
    cache = zeros(1, 16, 8, 128)
    for batch, queries, keys in itertools.product((1, 4, 16, 64), (1, 4, 40, 300), (256, 2048, 32768)):
        table = zeros(batch, keys // 16, dtype=torch.int32)
        step = zeros(1, 1, 32, 128).expand(batch, queries, -1, -1), cache, cache, table, ints([1] * batch)
        size = attngen.workspace_size(attngen.paged_attention, *step, causal=True, sm=90)
        kernels = attngen.explain(attngen.paged_attention, *step, causal=True, sm=90)
        attngen.paged_attention(*step, causal=True, workspace=torch.empty(size, dtype=torch.uint8))
        assert {name.removesuffix("_combine") for name, *_ in events("launch")} == set(kernels)


def test_an_output_may_overlap_only_its_own_queries():
    x, wide = zeros(1, 4, 8, 128), zeros(1, 4, 2, 512)
    attngen.attention(x, K, K, out=x)
    driver.fake_take_log()
    with pytest.raises(ValueError, match="out is written, so it must not overlap v"):
        attngen.attention(Q, Q, x, out=x)
    with pytest.raises(ValueError, match="out is written, so it must not overlap q"):
        attngen.attention(wide, wide.clone(), wide.clone(), out=wide)
    assert not events("launch")


@st.composite
def views(draw, memory):
    """[1, 2, 2, 8], with rows anywhere in `memory` that do not overlap one another."""
    token, head = draw(st.permutations([inner := draw(st.integers(1, 4)), draw(st.integers(inner + 1, 9))]))
    return memory.as_strided((1, 2, 2, 8), (0, 8 * token, 8 * head, 1), 8 * draw(st.integers(0, 12)))


@given(st.data())
def test_overlap_is_exact(data):
    memory, q = zeros(256), zeros(1, 2, 2, 8)
    out, v = data.draw(views(memory)), data.draw(views(memory))
    out.fill_(1)
    assert overlap(out, v) == bool(v.any())
    if v.any():
        with pytest.raises(ValueError, match="overlap v"):
            attngen.attention(q, q, v, out=out)
    else:
        attngen.attention(q, q, v, out=out)
