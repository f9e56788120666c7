import subprocess
import sys
from pathlib import Path

SOURCE = """
import os, pytest
def test_plain(): pass
def test_optional():
    if not os.path.exists("installed"): pytest.skip()
if os.path.exists("installed"):
    def test_not_collected_before(): pass
"""


def test_only_what_passed_in_a_folder_of_kernel_tests_is_left_out(tmp_path):
    def passed(*options):
        command = [sys.executable, "-m", "pytest", "-rp", "--import-mode=importlib", "--rootdir=.", *options]
        lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
        return {line.split()[1] for line in lines if line.startswith("PASSED")}

    for folder in ("ops", "core"):
        (tmp_path / "tests" / folder).mkdir(parents=True)
        (tmp_path / "tests" / folder / "test_it.py").write_text(SOURCE)
    (tmp_path / "second_pass.py").write_text((Path(__file__).parents[1] / "second_pass.py").read_text())
    assert len(passed("--junitxml=first.xml")) == 2
    (tmp_path / "installed").touch()
    second = passed("-p", "second_pass", "--first-pass=first.xml")
    assert len(second) == 5 and "tests/ops/test_it.py::test_plain" not in second
