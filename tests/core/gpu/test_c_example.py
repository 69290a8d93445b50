from tests.support import c_example


def test_the_c_example_attends(cuda, library_dir, tmp_path):
    result = c_example.run(c_example.build(library_dir, tmp_path))
    assert result.returncode == 0, result.stdout
    for line in ("All 4800 rows are right", "All 16 rows are right", "got 301 for request 1"):
        assert result.stdout.count(line) == 2, result.stdout
