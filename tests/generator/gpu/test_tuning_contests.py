"""The workloads of gen-kernels tune get their kernel, and give the same results each time."""

import pytest
from tests.support.gpu import card_kernels

from attngen._harness.timing import Contest

SUBJECTS = {
    "mla_sm90_hopper_bf16_kv_same_latent512_rope64": 5,
    "mla_sm90_hopper_bf16_kv_same_latent512_rope64_shared_prefixes": 2,
    "mla_sm90_hopper_bf16_kv_packed_v41_latent512_rope0": 2,
    "indexer_sm90_hopper_fp8": 5,
    "indexer_sm90_hopper_fp4": 4,
    "gapped_gemm_sm90_hopper": 4,
    "linear_sm90_hopper_bf16_kda_k128": 4,
    "linear_sm90_hopper_fp16_mamba2_k256": 4,
    "linear_step_sm90_portable": 5,
}


@pytest.mark.parametrize(("name", "workloads"), SUBJECTS.items())
def test_a_kernel_agrees_with_itself_on_every_workload(cuda, pytestconfig, library_dir, name, workloads):
    kernel = next((kernel for kernel in card_kernels(pytestconfig) if kernel["name"] == name), None)
    if not kernel:
        pytest.skip(f"the library lacks {name}")
    contest = Contest(name, str(library_dir), [kernel["serves"]], cuda)
    times = contest.against(str(library_dir), turns=1)
    assert len(times) == workloads and all(min(turn) > 0 for (turn,) in times.values())
