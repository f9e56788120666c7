from pathlib import Path

import pytest
from click.testing import CliRunner

from phikernels.cli import main


@pytest.fixture
def new_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["new-backend", *arguments], catch_exceptions=False)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("name", ["acme", "My_Chip2"])
def test_a_new_project_installs_and_passes_untouched(name, new_backend, site):
    assert new_backend(name).exit_code == 0
    project = Path(f"phikernels-{name}").resolve()
    site.install(project)
    done = site.phikernels("check", "--backend", name)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"{name}: 2 kernels, 2 passed" in done.stdout
    assert "2 passed" in site.python("-m", "pytest", project).stdout


@pytest.mark.parametrize(
    "name", ["", "my-chip", "2fast", "a b", "../up", "acme\n", "class", "_", "puce_é", "cpu", "CUDA"]
)
def test_a_bad_name_is_refused_and_nothing_is_written(name, new_backend):
    result = new_backend(name)
    assert (result.exit_code, "NAME" in result.output, contents()) == (2, True, {})


@pytest.mark.parametrize("folder", ["phikernels-acme", "phikernels-acme/README.md", "phikernels-acme/README.md/sub"])
def test_nothing_is_ever_overwritten(folder, new_backend):
    new_backend("acme")
    Path("phikernels-acme/README.md").write_text("my notes")
    before = contents()
    assert new_backend("acme", "--dir", folder).exit_code == 2
    assert contents() == before


def test_an_empty_folder_is_filled(new_backend):
    assert new_backend("acme", "--dir", ".").exit_code == 0
    assert Path("phikernels_acme/kernels.py").is_file()
