"""`softmax_out` on the CPU path, in the reference, and as the library plans it."""

import pytest
import torch
from tests.core import softmax_calls

import attngen

CPU = torch.device("cpu")
EVERY_CALL = pytest.mark.parametrize("name", softmax_calls.NAMES)


@EVERY_CALL
@pytest.mark.parametrize("module", [attngen, attngen.reference], ids=["public", "reference"])
def test_it_takes_what_would_be_returned(name, module):
    softmax_calls.assert_is_filled(softmax_calls.call_of(name, CPU, module), CPU)


@EVERY_CALL
def test_a_wrong_one_is_refused_by_name(name):
    call, right = softmax_calls.call_of(name, CPU), torch.zeros(softmax_calls.ROWS)
    for mode, given in [(None, right), ("stats", right), ("lse", right[1:]), ("lse", right.bfloat16())]:
        with pytest.raises(ValueError, match="softmax_out"):
            call(return_softmax=mode, softmax_out=given)
    assert not right.any()


@EVERY_CALL
def test_the_library_takes_an_lse_with_heads_first(name, library_dir):
    call, lse = softmax_calls.call_of(name, CPU), torch.empty(softmax_calls.ROWS[::-1]).T
    options = call.keywords | {"return_softmax": "lse", "softmax_out": lse}
    assert attngen.explain(call.func, *call.args, sm=90, **options)


@pytest.mark.parametrize("name", ["attention", "mla.decode"])
def test_autograd_and_the_compiler_see_the_write(name):
    call, lse = softmax_calls.call_of(name, CPU), torch.zeros(softmax_calls.ROWS)
    call(return_softmax="lse", softmax_out=lse)
    assert lse._version
    traced = torch.zeros_like(lse)
    fill = torch.compile(
        lambda x: call(return_softmax="lse", softmax_out=x), fullgraph=True, backend="aot_eager"
    )
    fill(traced)
    assert traced.equal(lse)
