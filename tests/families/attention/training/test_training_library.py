"""The spec `training`, a sample of its kernels on the emulator, and a library without them."""

import json
from pathlib import Path

import pytest
import torch
from tests.families.attention.own_library import build, run_tests
from tests.support.generator_helpers import gen_kernels

import attngen
from attngen._families.attention.cases import backward
from attngen._families.attention.merge import merge_backward
from attngen_generator.plan.selection import plan_for


def kernels_of(spec, sm):
    return {kernel.name: kernel for kernel in plan_for(spec, [str(sm)], [], []).kernels}


@pytest.mark.parametrize("sm", [86, 90])
def test_training_adds_gradients_and_dropout_to_the_default_spec_and_changes_nothing(sm):
    default, training = kernels_of("default", sm), kernels_of("training", sm)
    assert {name: training[name].tiles for name in default} == {name: k.tiles for name, k in default.items()}
    for name, kernel in training.items():
        is_for_training = kernel.family.name in backward.FAMILIES or kernel.fixed.get("dropout")
        assert bool(is_for_training) == (name not in default), name


def test_a_model_gets_its_backward_kernels_when_asked(tmp_path):
    config = {"model_type": "gemma2", "head_dim": 256, "dtype": "bfloat16", "attn_logit_softcapping": 50}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = tmp_path / "spec.yaml"
    options = ["--with", "family=backward", "--with", "dropout=true", "--write-spec", spec]
    assert gen_kernels("plan", "--sm", 90, "--model", tmp_path, *options).exit_code == 0
    names = kernels_of(str(spec), 90)
    assert "backward_sm90_hopper_d256_bf16_no_alibi_softcapping_lean" in names
    assert {"backward_sm90_hopper_d256_bf16_patterns", "bias_gradients_sm90_portable_bf16"} <= names.keys()
    assert {
        "prefill_sm90_hopper_tma_d256_bf16_kv_same_dropout",
        "merge_gradients_sm90_portable",
    } <= names.keys()


def test_a_library_without_them_names_the_command_that_builds_them(manifest):
    if any(kernel["family"] == "backward" for kernel in manifest["kernels"]):
        pytest.skip("needs a library that cannot train")
    sm, q = manifest["sms"][0], torch.zeros(1, 9, 2, 64, dtype=torch.bfloat16)
    command = f"`gen-kernels --sm {sm} --spec training`"
    with pytest.raises(attngen.NoKernelError, match=f"A backward pass needs .*{command}"):
        attngen.explain(attngen.attention_backward, q, q, q, q, q, torch.zeros(1, 9, 2), sm=sm)
    with pytest.raises(attngen.NoKernelError, match=f"Dropout needs .*{command}"):
        attngen.explain(attngen.attention, q, q, q, dropout=0.1, sm=sm)
    lse = torch.zeros(1, 9, 2)
    with pytest.raises(attngen.NoKernelError, match=f"The gradient of a merge needs .*{command}"):
        attngen.explain(merge_backward, [q], [lse], [q], [lse], q, lse, False, sm=sm)


@pytest.mark.timeout(600)  # it may have to build
def test_the_sample_s_kernels_on_the_emulator():
    cases = Path(__file__).with_name("emulated_cases.py")
    library = build(Path(__file__).with_name("sample.yaml"), 90, "training-sample", "--strict")
    run_tests(library, cases, ATTNGEN_TEST_DEVICE="emulator")
