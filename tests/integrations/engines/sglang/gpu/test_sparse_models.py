"""DeepSeek-V4 and MiniMax-M3 on a GPU, with prefix hits, chunked prompts and speculation."""

import pytest
from tests.integrations.engines.sglang import sparse_cases
from tests.integrations.engines.sglang.gpu import engines

pytestmark = engines.MARKS


@pytest.mark.parametrize("name", sparse_cases.CASES)
def test_answers_match_transformers(cuda, tmp_path, name):
    case = sparse_cases.CASES[name]
    engines.check(case.but(**engines.OVERLAP if case.has_drafts else {}), tmp_path, sparse_cases)
