import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import ml_dtypes
import numpy as np
import pluggy

ROOT = Path(__file__).parents[2]
gpu_check = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "gpu_check.py")))


def check(*arguments):
    command = [sys.executable, "-m", "tools.gpu_check", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )


def run(tmp_path, *commands, seconds=60):
    with (tmp_path / "log").open("a") as log:
        return gpu_check.run_commands(commands, dict(os.environ), seconds, log), (tmp_path / "log").read_text()


def test_one_part_runs_alone_on_the_shim_and_is_written_down(tmp_path):
    done = check("sanitizer", "--shim", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == ["sanitizer.log", "summary.txt"]
    assert "PASSED" in (tmp_path / "sanitizer.log").read_text()
    assert (tmp_path / "summary.txt").read_text() == done.stdout
    assert "a rehearsal on the host shim" in done.stdout and "sanitizer: passed" in done.stdout


def test_with_no_gpu_it_says_why_and_runs_nothing(tmp_path):
    done = check("--out", tmp_path)
    assert (done.returncode, [file.name for file in tmp_path.iterdir()]) == (1, ["summary.txt"])
    assert "No part was run: " in done.stdout


def test_a_checkout_that_is_not_installed_has_its_backends(tmp_path):
    """Without `site`, the packages are there but the link that installs this checkout is not."""
    packages = tmp_path / "packages"
    packages.mkdir()
    for module in (click, ml_dtypes, np, pluggy):
        for path in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (packages / path.name).symlink_to(path)
    script = """
import pathlib, subprocess, sys, tools.gpu_check
tools.gpu_check.use_this_checkout(pathlib.Path(sys.argv[1]))
subprocess.run([sys.executable, "-S", "-c", "import phikernels; print(len(phikernels.kernels(backend='cuda')) > 0)"])
"""
    command, environment = [sys.executable, "-S", "-c", script, tmp_path], os.environ | {"PYTHONPATH": str(packages)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_a_command_past_its_limit_is_stopped_and_its_output_is_kept(tmp_path):
    verdict, log = run(tmp_path, ["sh", "-c", "echo started; sleep 600"], seconds=1)
    assert (verdict, log.splitlines()[-1]) == ("stopped at its time limit", "started")


def test_one_failure_fails_its_part_and_a_missing_tool_is_no_pass(tmp_path):
    assert run(tmp_path, ["true"], ["sh", "-c", "exit 3"])[0] == "failed with status 3"
    assert run(tmp_path, ["no-such-tool"])[0] == "not run, as no-such-tool is not on the PATH"
