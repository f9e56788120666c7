"""Builds an application with PyInstaller, and runs it where nothing is installed. It needs a package index."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("PHIKERNELS_TEST_BUNDLE"), reason="PHIKERNELS_TEST_BUNDLE is not set"
)

ROOT = Path(__file__).parents[2]
APPLICATION = """
import sys
from importlib import resources

import phikernels as phi
from phikernels.cli import main

if len(sys.argv) > 1:
    main()
with phi.trace() as calls:
    values, _ = phi.ops.mode([7.0, 2.0, 7.0])
print(values.numpy(), calls[0].key.backend, sys.frozen, len(phi.kernels()))
print(any(file.name.endswith(".cu") for file in resources.files("phikernels_cuda").iterdir()))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bundle")


@pytest.fixture(scope="module")
def installed_kernels(folder):
    """Installs phikernels and another plugin, bundles the application with no options, and counts the kernels."""
    python = folder / "venv" / "bin" / "python"
    run(sys.executable, "-m", "phikernels", "new-backend", "acme", "--device", cwd=folder)
    run(sys.executable, "-m", "venv", folder / "venv")
    run(python, "-m", "pip", "install", "--no-compile", "pyinstaller", ROOT, folder / "phikernels-acme")
    (folder / "app.py").write_text(APPLICATION)
    run(python, "-m", "PyInstaller", "app.py", cwd=folder)
    count = run(python, "-c", "import phikernels; print(len(phikernels.kernels()))", cwd=folder).strip()
    (folder / "venv").rename(folder / "out-of-reach")
    return count


@pytest.fixture
def application(folder, installed_kernels, tmp_path):
    return lambda *arguments: run(folder / "dist/app/app", *arguments, cwd=tmp_path, env={"HOME": str(tmp_path)})


def test_a_bundle_has_every_kernel_and_runs_the_cpu_backend(application, installed_kernels):
    assert application() == f"7.0 cpu True {installed_kernels}\nTrue\n"


def test_a_bundle_has_other_plugins_and_the_samples(application):
    assert "acme: 2 kernels, 2 passed" in application("check", "--backend", "acme")


def test_a_bundle_runs_the_demo(application):
    assert "Every kernel agrees with reference." in application("demo", "--steps", 2)


def test_a_bundle_has_the_templates(application, tmp_path):
    application("new-backend", "chip", "--device")
    assert (tmp_path / "phikernels-chip/phikernels_chip/device.py").is_file()
