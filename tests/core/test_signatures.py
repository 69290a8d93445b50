"""A public signature, the function that implements it and the declared operations must agree."""

import inspect

import pytest
import torch

import attngen
from attngen._families.attention.api import Options
from attngen_families.registry import operations

MODULES = (attngen, attngen.buffers, attngen.indexer, attngen.linear, attngen.mla, attngen.rope)
MODULES += (attngen.reference,)
MODULES += tuple(getattr(attngen.reference, name) for name in ("buffers", "indexer", "linear", "mla", "rope"))
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if hasattr(getattr(module, name), "implementation")
}


def positional(parameters):
    return [
        name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_an_implementation_takes_what_its_signature_lists(function):
    public, own = (inspect.signature(each).parameters for each in (function, function.implementation))
    assert positional(own) == positional(public)
    assert all(public[name].default == own[name].default for name in public.keys() & own.keys())

    passed_on = public.keys() - own.keys()
    assert not [name for name in passed_on if public[name].default not in (None, False)]
    composite = {"mask", "window", "sage", "variant", "skip_softmax", "rope", "return_softmax", "out_dtype"}
    composite |= {"replay", "dt_limit"}
    plain = passed_on - composite - {"softmax_out", "workspace", "backend"}
    assert any(plain <= operation.parameters().keys() for operation in operations())


def test_an_argument_that_only_the_operation_has_is_refused():
    with pytest.raises(TypeError, match=r"topk\(\) got an unexpected keyword argument 'first_request'"):
        attngen.indexer.topk(torch.zeros(2, 4), 1, first_request=1)


def test_a_missing_argument_is_reported_under_the_public_name():
    with pytest.raises(TypeError, match=r"^topk\(\) missing"):
        attngen.indexer.topk(torch.zeros(2, 4))


def test_the_packed_forms_take_the_options_of_attention():
    own = {"q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "out", "out_dtype"}
    assert Options.__annotations__.keys() == inspect.signature(attngen.attention).parameters.keys() - own


@pytest.mark.parametrize("name", ["attention", "paged_attention", "sage_quantize"])
def test_the_reference_takes_the_same_options(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters for module in (attngen, attngen.reference)
    )
    assert list(theirs) == [option for option in ours if option not in ("workspace", "backend")]
