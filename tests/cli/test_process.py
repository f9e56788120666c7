"""What needs a process of its own: start-up, the environment, installed plugins, pipes and signals."""

import json
import os
import signal
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "phikernels"]


def run(*arguments, stdout=subprocess.PIPE, **variables):
    environment = os.environ | variables
    return subprocess.run([*COMMAND, *arguments], env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True)


def installed_plugin(folder, source):
    """A PYTHONPATH on which the plugin `acme` is installed."""
    (folder / "acme_kernels.py").write_text(source)
    info = folder / "acme_kernels-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-kernels\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text("[phikernels]\nacme = acme_kernels\n")
    return str(folder)


@pytest.fixture
def broken_plugin(tmp_path):
    return installed_plugin(tmp_path, "raise OSError('libacm\\xe9.so is missing')")


def test_list_loads_no_kernel_arithmetic_and_no_other_command():
    """Numba itself is imported, since that is how the cpu backend learns whether it can run."""
    result = run("list", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "numpy" in imported
    assert imported & {"numba.np.arrayobj", "phikernels_cpu.simd", "phikernels.testing", "torch", "pytest"} == set()


def test_a_plugin_that_fails_is_listed_with_its_cause(broken_plugin):
    result = run("backends", "--json", PYTHONPATH=broken_plugin)
    records = json.loads(result.stdout)
    assert {"name": "acme", "available": False, "reason": "OSError: libacmé.so is missing"} in records
    assert (result.returncode, result.stderr) == (0, "")


def test_a_plugin_that_fails_costs_list_one_line_of_warning(broken_plugin):
    result = run("list", "mode", "--json", PYTHONPATH=broken_plugin)
    assert "reference" in {record["backend"] for record in json.loads(result.stdout)}
    assert result.stderr == "Warning: the plugin acme failed to load: OSError: libacmé.so is missing\n"


def test_an_ascii_terminal_gets_escapes(broken_plugin):
    result = run("backends", PYTHONPATH=broken_plugin, PYTHONIOENCODING="ascii", PHIKERNELS_DISABLE_PLUGINS="cpu,cuda")
    assert result.returncode == 0
    assert "libacm\\xe9.so is missing" in result.stdout
    assert "acme-kernels 1.2" in result.stdout
    assert "disabled by PHIKERNELS_DISABLE_PLUGINS" in result.stdout


def test_a_narrow_terminal_cuts_nothing(cli):
    assert run("show", "sparse_conv3d_inverse_grad", COLUMNS="20").stdout == (
        cli("show", "sparse_conv3d_inverse_grad").stdout
    )


@pytest.mark.parametrize("variable", ["BACKENDS", "FALLBACK", "THREADS", "VERIFY", "TUNED"])
def test_a_bad_environment_variable_is_a_usage_mistake(variable):
    result = run("list", **{f"PHIKERNELS_{variable}": "many"})
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert f"PHIKERNELS_{variable}" in message
    assert "'many'" in message


@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"]])
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run(*arguments, stdout=pipe, PYTHONUNBUFFERED="").stderr == ""


def test_ctrl_c_is_quiet():
    with subprocess.Popen(
        [*COMMAND, "demo", "--steps", "1000"],
        env=os.environ | {"PHIKERNELS_BACKENDS": "reference"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background inherits a disposition that ignores the signal.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (130, b"")
