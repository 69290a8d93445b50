"""The main kinds of model on a GPU, with prefix hits, chunked prompts and speculation."""

import pytest
from tests.integrations.engines.sglang import cases
from tests.integrations.engines.sglang.gpu import engines

pytestmark = engines.MARKS


@pytest.mark.parametrize("name", cases.MAIN_NAMES)
def test_answers_match_transformers(cuda, tmp_path, name):
    engines.check(cases.CASES[name].but(**engines.OVERLAP if name == "tree" else {}), tmp_path)


def test_an_e4m3_cache_loses_at_most_twice_what_it_does_with_sglangs_own_back_end(cuda, tmp_path):
    engines.check_fp8_against_sglangs_own_back_end(cases.FP8, tmp_path)
