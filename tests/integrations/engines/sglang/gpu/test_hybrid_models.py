"""Models with linear layers on a GPU: one engine for each mixer."""

import pytest
from tests.integrations.engines.sglang import hybrids
from tests.integrations.engines.sglang.gpu import engines

pytestmark = engines.MARKS

CASES = {
    "gdn": hybrids.CASES["gdn"].but(**engines.OVERLAP, **engines.PREFILL_GRAPHS),
    "kda_tree": hybrids.CASES["kda_tree"],
    "mamba2_chain": hybrids.CASES["mamba2_chain"],
}


@pytest.mark.parametrize("name", CASES)
def test_answers_match_transformers(cuda, tmp_path, name):
    engines.check(CASES[name], tmp_path, hybrids)
