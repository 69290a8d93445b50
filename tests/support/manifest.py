import json

import pytest


@pytest.fixture(scope="session")
def manifest(library_dir):
    return json.loads((library_dir / "manifest.json").read_text())


@pytest.fixture(scope="session")
def sm(manifest):
    """An SM that the library under test serves."""
    return manifest["sms"][0]
