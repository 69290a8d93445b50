import pytest
from tests.support.generator_helpers import ToyProject, compiled_count


@pytest.fixture
def toy(tmp_path, monkeypatch):
    return ToyProject(tmp_path).lend_interface(monkeypatch)


@pytest.fixture
def built(toy):
    assert compiled_count(toy.build()) == 2
    return toy
