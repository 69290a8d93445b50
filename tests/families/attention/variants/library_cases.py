"""Needs no GPU, but ATTNGEN_LIBRARY must name an SM90 build of variants.yaml."""

import json
import re

import pytest
import torch
from tests.support.paths import ROOT

import attngen
from attngen._harness.kernels import verify_kernel
from attngen_generator.deploy.explain import explain

Q, K = torch.empty(2, 300, 8, 128, dtype=torch.bfloat16), torch.empty(2, 400, 2, 128, dtype=torch.bfloat16)


@pytest.fixture
def manifest(library_dir):
    return json.loads((library_dir / "manifest.json").read_text())


def kernels(variant, q=Q, **options):
    return attngen.explain(attngen.attention, q, K, K, variant=variant, sm=90, **options)


def reals(**changes):
    arrays = {"gain": torch.ones(2), "focus": torch.ones(2, 300), "prior": torch.ones(1, 400)}
    return attngen.Variant("reals")(**{"warmth": 1.0} | arrays | changes)


def test_no_kernel_spills(manifest):
    assert [k["name"] for k in manifest["kernels"] if k["spill_bytes"] or k["serialized_wgmma"]] == []


def test_a_call_gets_its_variant_s_kernel(library_dir):
    alibi = attngen.Variant("alibi")(slope=torch.ones(8))
    (prefill,), (decode,) = kernels(alibi), kernels(alibi, Q[:, :1])
    assert prefill.startswith("prefill") and decode.startswith("decode")
    assert prefill.endswith("_variant_alibi") and decode.endswith("_variant_alibi")
    assert kernels(reals())[0].endswith("_variant_reals")
    assert "variant" not in kernels(None, alibi_slopes=torch.ones(8))[0]
    words = ["dtype=bf16", "head_dim=128", "variant=alibi"]
    assert f"Kernel: {prefill}" in explain(library_dir, words, "any").text


def test_a_miss_shows_the_entry_to_add():
    with pytest.raises(attngen.NoKernelError, match=r"softcapping: true.*variant: alibi"):
        kernels(attngen.Variant("alibi")(slope=torch.ones(8)), softcap=3.0)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"gain": torch.ones(3)}, "gain must have shape"),
        ({"gain": torch.ones(2).int()}, "gain must .*float32"),
        ({"focus": torch.ones(2, 299)}, "focus must have shape"),
        ({"focus": torch.ones(2, 600)[:, ::2]}, "focus must .*stride"),
        ({"prior": torch.ones(3, 400)}, "prior must have shape"),
        ({"prior": torch.ones(400)}, "prior must"),
        ({"prior": torch.ones(2, 399)}, "cover the request's number of keys, 400, but covers 399"),
        ({"warmth": torch.nan}, "NaN"),
    ],
)
def test_bad_arguments_are_refused(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        kernels(reals(**changes))


@pytest.mark.parametrize(
    ("name", "complaint"), [("alibi", "another definition"), ("other", "no variant other")]
)
def test_a_definition_from_elsewhere_is_refused(manifest, tmp_path, name, complaint):
    foreign = {"variants": {name: manifest["variants"]["alibi"] | {"digest": "0"}}}
    (tmp_path / "manifest.json").write_text(json.dumps(foreign))
    with pytest.raises(attngen.NoKernelError, match=complaint):
        kernels(attngen.Variant(name, source=tmp_path)(slope=torch.ones(8)))


def test_verify_s_cases_reach_a_variant_s_kernel(manifest):
    (kernel,) = (
        k for k in manifest["kernels"] if k["family"] == "decode" and k["name"].endswith("documents")
    )
    verify_kernel(kernel, "cpu")


def test_the_example_of_the_manual_equals_the_built_in_alibi():
    page = (ROOT / "docs/variants.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    built_in = attngen.attention(*(names[x] for x in "qkv"), causal=True, alibi_slopes=names["slopes"])
    torch.testing.assert_close(names["out"], built_in, atol=2e-2, rtol=0)
