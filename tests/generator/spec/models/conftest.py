import json

import pytest
from tests.support.generator_helpers import gen_kernels


@pytest.fixture
def plan(tmp_path):
    def run(*configs, options=()):
        paths = [tmp_path / f"{index}.json" for index in range(len(configs))]
        for path, config in zip(paths, configs, strict=True):
            path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return gen_kernels("plan", "--sm", "90", "--json", "--model", *paths, *options)

    return run
