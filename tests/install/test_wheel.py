import configparser
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import phikernels as phi

ROOT = Path(__file__).parents[2]
BACKENDS = ("reference", "cpu", "cuda")
PACKAGES = [ROOT / "phikernels", *(ROOT / "plugins" / f"phikernels_{backend}" for backend in BACKENDS)]
DIST_INFO = f"phikernels-{phi.__version__}.dist-info"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which is what `build` does by default, so a file missing from either is missing here."""
    pytest.importorskip("build.env")
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], cwd=folder, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_every_file_of_the_framework_and_the_three_backends(wheel):
    files = {
        file.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert files - set(wheel.namelist()) == set()


def test_the_wheel_holds_the_cuda_sources_the_type_markers_and_the_licence(wheel):
    names = wheel.namelist()
    assert any(name.startswith("phikernels_cuda/") and name.endswith(".cu") for name in names)
    assert {f"{package.name}/py.typed" for package in PACKAGES} <= set(names)
    assert b"Apache License" in wheel.read(f"{DIST_INFO}/licenses/LICENSE")


def test_the_wheel_holds_no_tests_no_shim_and_no_opencl_plugin(wheel):
    names = wheel.namelist()
    assert {name.partition("/")[0] for name in names} == {DIST_INFO, *(package.name for package in PACKAGES)}
    assert [name for name in names if "shim" in name or "opencl" in name] == []


def test_the_wheel_declares_the_backends_and_the_command(wheel):
    entry_points = configparser.ConfigParser()
    entry_points.read_string(wheel.read(f"{DIST_INFO}/entry_points.txt").decode())
    assert dict(entry_points["phikernels"]) == {backend: f"phikernels_{backend}" for backend in BACKENDS}
    assert dict(entry_points["console_scripts"]) == {"phikernels": "phikernels.cli:main"}
