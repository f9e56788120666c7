import errno
import os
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
    "name",
    ["", "my-chip", "2fast", "a b", "../up", "acme\n", "class", "_", "puce_é", "cpu", "CUDA", "composite", "[/b]"],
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


ON_THE_DEVICE = """
import phikernels as phi

@phi.define_op("double_", outputs=("x",), mutates=("x",))
def double_(x: phi.Meta) -> phi.Meta:
    return x

@phi.register_kernel("double_", backend="reference", dtypes=["float64"])
def kernel(ctx, x):
    x.data[...] *= 2
    return x

x = phi.tensor([-1.0, 2.0], place="My_NPU:1")
with phi.trace() as calls, phi.options(fallback="allow"):
    phi.dispatch("double_", x)
    out = phi.ops.relu(x)
print(type(x.data).__name__, out.place, out.numpy(), [call.key.backend for call in calls])
try:
    x.to("my_npu:99")
except phi.InvalidArgumentError as error:
    print(error)
"""


def test_a_new_device_installs_passes_and_has_its_own_memory(new_backend, site):
    assert new_backend("My_NPU", "--device").exit_code == 0
    project = Path("phikernels-My_NPU").resolve()
    site.install(project)
    done = site.phikernels("check", "--backend", "My_NPU")
    assert (done.returncode, done.stderr) == (0, "")
    assert "My_NPU: 2 kernels, 2 passed" in done.stdout
    assert site.prints(ON_THE_DEVICE).splitlines() == [
        "DeviceArray my_npu:1 [0. 4.] ['reference', 'My_NPU']",
        "place 'my_npu:99' does not exist: the last one is my_npu:1",
    ]
    snippet = (project / "README.md").read_text().split("```")[3].removeprefix("python")
    assert site.prints(snippet) == snippet.partition("# ")[2].strip()


def test_a_device_cannot_take_the_name_of_a_built_in_place(new_backend):
    result = new_backend("GPU", "--device")
    assert (result.exit_code, "built-in place" in result.output, contents()) == (2, True, {})


def test_a_folder_named_like_markup_is_printed_as_text(new_backend):
    assert "Wrote [/b] $name." in new_backend("acme", "--dir", "[/b] $name").output
    assert Path("[/b] $name/pyproject.toml").is_file()


@pytest.mark.parametrize("folder", [".", "new", "new/within"])
def test_a_full_disk_leaves_nothing_and_the_same_command_then_works(folder, new_backend, monkeypatch):
    write_text, here = Path.write_text, Path.cwd().stat()

    def fail_on_the_last(path, text, **options):
        write_text(path, text, **options)
        if path.name == "test_conformance.py":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fail_on_the_last)
        result = new_backend("acme", "--dir", folder)
    assert (result.exit_code, "No space left" in result.output, contents()) == (2, True, {})
    assert new_backend("acme", "--dir", folder).exit_code == 0
    assert Path(folder, "tests/test_conformance.py").is_file()
    assert os.path.samestat(Path.cwd().stat(), here)
