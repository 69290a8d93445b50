"""The FlashMLA drop-in and FlashAttention-3's `qv` on the kernels, and beside the real libraries."""

import pytest
import torch
from tests.integrations.compat.latent_dropin_cases import FLASH_MLA, QV, check

# On Hopper, FlashMLA refuses a second pool of packed rows.
BESIDE = [("flash_mla", case) for case in FLASH_MLA if not getattr(case, "extra", False)]
# Of the builds of FlashAttention-3, this one has the wider V that qv needs, and no pages.
BESIDE += [("fa3_fwd_interface", case) for case in QV if not case.paged]


@pytest.mark.parametrize("case", FLASH_MLA + QV, ids=repr)
def test_a_call_matches_the_oracle(device, case):
    case.build(device)
    check(case, case.run())


@pytest.mark.parametrize(("module", "case"), BESIDE, ids=repr)
def test_the_real_library_agrees(cuda, module, case):
    if torch.cuda.get_device_capability(cuda)[0] != 9:
        pytest.skip("needs Hopper, which the real library is built for")
    real = pytest.importorskip(module, exc_type=ImportError)
    case.build(cuda)
    theirs = case.run(real)
    check(case, theirs)
    ours = case.run()
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    plain_error = (case.expected(case.q.dtype)[0] - case.expected(torch.float64)[0]).abs().max().item()
    torch.testing.assert_close(ours[0], theirs[0], atol=2 * plain_error, rtol=torch.finfo(case.q.dtype).eps)
    torch.testing.assert_close(ours[1:], theirs[1:], atol=1e-3, rtol=0)
