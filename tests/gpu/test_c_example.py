import c_example


def test_the_c_example_attends(cuda, library_dir, tmp_path):
    result = c_example.run(c_example.build(library_dir, tmp_path))
    assert result.returncode == 0, result.stdout
    assert "All 4800 rows are right" in result.stdout and "All 16 rows are right" in result.stdout
