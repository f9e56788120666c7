"""The plugins in sources/ are installed side by side, each as a distribution of its own."""

import json
import shutil
from pathlib import Path

import pytest

SOURCES = Path(__file__).parent / "sources"
PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "{name}"
version = "1"
entry-points.phikernels.{name} = "{name}"
[tool.hatch.build.targets.wheel]
only-include = ["{name}.py"]
"""
CAUSES = {
    "unimportable": "OSError: libacme.so: cannot open shared object file",
    "halfway": "RuntimeError: the licence server is down",
    "colliding": "relu (reference, any, float64) is already served by phikernels_reference",
    "futuristic": "needs plugin API version 99",
    "missigned": "must be (ctx, x)",
    "mishooked": "verbose",
}
RELU = """
with phi.trace() as calls:
    out = phi.ops.relu([-1.0, 2.0])
print(calls[0].key.backend, out.numpy().tolist())
"""


@pytest.fixture(scope="module", autouse=True)
def installed(site, tmp_path_factory):
    projects = []
    for source in SOURCES.glob("*.py"):
        projects.append(project := tmp_path_factory.mktemp(source.stem))
        shutil.copy(source, project)
        (project / "pyproject.toml").write_text(PYPROJECT.format(name=source.stem))
    site.install(*projects)


@pytest.fixture(scope="module")
def backends(site):
    done = site.phikernels("backends", "--json")
    assert done.returncode == 0, done.stderr
    return {backend["name"]: backend for backend in json.loads(done.stdout)}


@pytest.mark.parametrize("name", CAUSES)
def test_a_broken_plugin_is_listed_with_its_cause(name, backends):
    assert not backends[name]["available"]
    assert CAUSES[name] in backends[name]["reason"]


def test_the_other_backends_stay_available(backends):
    assert all(backends[name]["available"] for name in ("reference", "cpu", "sound"))


@pytest.mark.parametrize("first", ["phikernels", "sound"])
def test_the_sound_plugin_serves_whichever_is_imported_first(first, site):
    assert site.prints(f"import {first}\nimport phikernels as phi\n{RELU}") == "sound [0.0, 2.0]"


def test_nothing_of_a_broken_plugin_stays(site):
    code = f"""
import phikernels as phi
print({{kernel.key.backend for kernel in phi.kernels()}} & {set(CAUSES)}, hasattr(phi.ops, "leftover"))
with phi.options(backends=["reference"]):
    print(phi.ops.relu([-1.0, 2.0]).numpy().tolist())
"""
    assert site.prints(code) == "set() False\n[0.0, 2.0]"


def test_a_kernels_exception_keeps_its_traceback_and_no_other_backend_is_tried(site):
    done = site.python("-c", "import phikernels as phi; print(phi.ops.add([1.0], [2.0]))")
    assert (done.returncode, done.stdout) == (1, "")
    for part in ('sound.py", line', "in explode", "NotImplementedError: out of fuel", "add (sound, any, float64)"):
        assert part in done.stderr


def test_checking_a_broken_plugin_fails_with_its_cause(site):
    done = site.phikernels("check", "--backend", "halfway")
    assert done.returncode == 1
    assert CAUSES["halfway"] in done.stdout
    assert "Traceback" not in done.stderr


def test_check_tells_a_plugins_sound_kernel_from_its_faulty_one(site):
    done = site.phikernels("check", "--backend", "sound")
    assert done.returncode == 1
    assert "sound: 2 kernels, 1 failed, 1 passed" in done.stdout
