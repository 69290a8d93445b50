"""The drop-ins read no tensor's values, so they trace whole and never wait for a GPU."""

from dataclasses import replace

import pytest
import torch
from tests.integrations.compat.flash_cases import EVERY_PATH, MODULES

from attngen.compat.flash_attn_interface import flash_attn_combine


@pytest.mark.parametrize("name", EVERY_PATH)
def test_a_call_runs_on_tensors_without_values(name):
    call = EVERY_PATH[name].build("cpu")
    call.keywords = {key: x.to("meta") if torch.is_tensor(x) else x for key, x in call.keywords.items()}
    out, lse, *_ = call.run()
    assert out.is_meta and lse.is_meta and out.shape == call.q.shape


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "aot_eager") for name in EVERY_PATH), ("ragged-rotary", "inductor")]
)
def test_a_call_compiles_whole_with_dynamic_shapes(name, backend):
    torch.compiler.reset()
    case = EVERY_PATH[name]
    function = getattr(MODULES[case.version], case.build("cpu").name)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for extra in (0, 80):
        lengths = {
            key: getattr(case, key) + extra for key in ("queries", "keys", "new_keys") if hasattr(case, key)
        }
        call = replace(case, **lengths).build("cpu")
        with torch.compiler.set_stance("fail_on_recompile" if extra else "default"):
            call.check(compiled(**call.keywords))


def test_combine_compiles_whole():
    outs, lses = torch.randn(3, 2, 5, 4, 59), torch.randn(3, 2, 5, 4)
    compiled = torch.compile(flash_attn_combine, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(outs, lses), flash_attn_combine(outs, lses), atol=0, rtol=0)
