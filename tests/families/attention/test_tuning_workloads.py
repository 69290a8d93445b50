"""The workloads of gen-kernels tune get the kernel that they are meant to time."""

import json

from attngen._families.attention import workloads
from attngen._families.attention.cases.calls import Call
from attngen_generator.plan.selection import plan_for
from attngen_generator.tune.search import typical_calls

LONGEST = 300


def small(case):
    """Dispatch depends on the rows of a request, which for decode stay as they are."""
    lengths = tuple((min(queries, LONGEST), min(keys, LONGEST)) for queries, keys in case.lengths[-2:])
    return case.but(lengths=lengths, repeat=case.beams or 1, heads=case.heads // case.kv_heads, kv_heads=1)


def test_every_workload_gets_its_kernel(library_dir):
    manifest = json.loads((library_dir / "manifest.json").read_text())
    entries = {kernel["name"]: kernel for kernel in manifest["kernels"]}
    sm, checked = manifest["sms"][0], 0
    for part in plan_for("default", [str(sm)], ["family=prefill,decode", "dtype=bf16,fp8,int8"], []).families:
        for kernel, reached in part.reached.items():
            if kernel.name in entries and kernel.backend.tile_choices:
                for name, case in workloads.cases(entries[kernel.name], typical_calls(kernel, reached)):
                    assert kernel.name in Call(small(case), "cpu").explain(sm), name
                    checked += 1
    assert checked


def test_no_window_shortens_a_workload_s_keys_and_no_layout_cuts_them():
    for part in plan_for(
        "default", ["90"], ["family=prefill,decode", "dtype=bf16", "head_dim=128"], []
    ).families:
        for kernel, reached in part.reached.items():
            entry = {"family": part.family.name, "backend": kernel.backend.name}
            if kernel.name.endswith(("_no_softcapping", "_no_softcapping_lean")):
                cases = dict(workloads.cases(entry, typical_calls(kernel, reached)))
                assert not any(case.window for case in cases.values()), kernel.name
                assert "chunk" not in cases or cases["chunk"].lengths == ((1000, 6500),)
