"""The cases of `verify` pass what is right, and fail what is a little wrong."""

from dataclasses import replace

import pytest
import torch
from tests.families.linear.mixer_calls import each_mixer, in_float64, mix, run

from attngen._core.verifying.verdicts import Mismatch
from attngen._families.linear.cases import linear, linear_step
from attngen._families.linear.cases.mixer_case import MixerCase
from attngen._families.linear.cases.plain_chunks import in_chunks
from attngen._families.linear.reference.recurrence import Tokens

CASE = MixerCase(dims=(16, 24), lengths=(70, 2), layout="padded", pool_layout="row_gaps")


def test_the_reference_passes_a_sample_of_the_cases():
    kernel = {"name": "", "examples": [{"dtype": "fp16", "mixer": "kda", "key_dim": 128}]}
    for case in linear.cases_of(kernel)[1:-2:3] + linear_step.cases()[::5]:
        case.check("cpu")


@pytest.mark.parametrize("channels", [1, 8])
def test_the_yardstick_is_the_recurrence_when_nothing_is_rounded(channels):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 150, 2, 8) / 3
    g, beta, state = -torch.rand(150, 2, channels) / 9, torch.rand(150, 2), torch.randn(1, 2, 8, 8)
    given = {"q": q[None], "k": k[None], "v": v[None], "gate": g.squeeze(2)[None], "beta": beta[None]}
    given |= {
        "activated_gate": True,
        "activated_beta": True,
        "skips_norm": True,
        "scale": 1.0,
        "state": state,
    }
    out, states = in_chunks(Tokens(q, k, v, g, beta, 0 * v), state[0], [7], torch.float32, subtracts=True)
    torch.testing.assert_close((out[None], states[150][None]), run(given, "cpu"))


def with_fault(case, fault):
    class Faulty(MixerCase):
        @staticmethod
        def operation(**given):
            return fault(given)

    return Faulty(**vars(case))


def after_the_call(spoil):
    def fault(given):
        out = mix(given)
        spoil(given)
        return out

    return fault


FAULTS = {
    "out, in chunks": lambda given: given["out"][3:73].mul_(1.02),
    "out, in chunks: 1 of": lambda given: given["out"][67, 0, 5].add_(given["out"][3:73, 0].abs().max() / 8),
    "out, token by token": lambda given: given["out"][73:75].mul_(1.005),
    "state, in chunks": lambda given: given["state"][given["slots"][0], 1].mul_(1.02),
    "state, token by token": lambda given: given["state"][given["slots"][1]].mul_(1.0002),
    "are not zeros": lambda given: given["out"][76].fill_(1e-9),
    "out: .* bytes changed": lambda given: given["out"][0].zero_(),
    "state: .* bytes changed": lambda given: given["state"]._base.view(-1)[-1].zero_(),
    "seq_lens: .* bytes changed": lambda given: given["seq_lens"].zero_(),
}


@each_mixer
@pytest.mark.parametrize("message", FAULTS)
def test_a_small_fault_is_found(mixer, message):
    with pytest.raises(Mismatch, match=message):
        with_fault(replace(CASE, mixer=mixer), after_the_call(FAULTS[message])).check("cpu")


def test_a_beta_that_was_rounded_is_found():
    def fault(given):
        return mix(given, beta=in_float64(given)["beta"].sigmoid().bfloat16(), activated_beta=True)

    with pytest.raises(Mismatch, match="token by token"):
        with_fault(CASE, fault).check("cpu")
