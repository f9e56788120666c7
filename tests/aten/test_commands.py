"""A backend author's path through the command line. Each process imports torch, so there are few."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from phikernels.cli import main

TRAIN = """
import collections, sys, torch
from torch import nn
torch.manual_seed(0)
inner = nn.Sequential(collections.OrderedDict(grow=nn.Linear(8, 8), squash=nn.Tanh()))
model = nn.Sequential(nn.Tanh(), inner, nn.Linear(8, 8), nn.ReLU(True)).to(sys.argv[1])
inner.grow.weight.data.mul_(1000)
try:
    for _ in range(3):
        model(torch.randn(4, 8).to(sys.argv[1])).sum().backward()
except Exception:
    print("swallowed")
print("finished")
"""

OVERFLOWS = """
@phi.register_kernel("aten.tanh", backend="chip", dtypes=["float32"])
def tanh(ctx, self):
    with np.errstate(all="ignore"):
        e = np.exp(2 * self.data.memory)
        return DeviceArray(np.asarray((e - 1) / (e + 1)), ctx.place.device)
"""


@pytest.fixture
def project(tmp_path):
    """Scaffolds `chip` where a command finds it, and gives a function that adds kernels and runs a command."""
    assert CliRunner().invoke(main, ["new-backend", "chip", "--device", "--dir", str(tmp_path)]).exit_code == 0
    (tmp_path / "train.py").write_text(TRAIN)
    (info := tmp_path / "chip-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: chip\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[phikernels]\nchip = phikernels_chip\n")

    def run(command, kernels="", python=("-m", "phikernels")):
        with (tmp_path / "phikernels_chip" / "kernels.py").open("a") as file:
            file.write(kernels)
        how = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, *python, *command.split()], **how)

    return run


def test_from_the_scaffold_to_the_kernel_that_broke_the_model(project):
    done = project("record --aten -o calls train.py cpu", OVERFLOWS)
    assert (done.returncode, "swallowed" in done.stdout) == (0, False), done.stderr
    assert "The script defines" not in done.stdout
    missing = json.loads(project("list --missing --backend chip --cases calls --json").stdout)
    calls = {each["op"]: each["calls"] for each in missing}
    assert (calls["aten.addmm"], calls["aten.relu"], "aten.tanh" in calls, "aten.t" in calls) == (6, 3, False, False)
    assert [each["seconds"] for each in missing] == sorted((each["seconds"] for each in missing), reverse=True)

    assert project("record --device chip -o on_chip train.py chip").returncode == 0
    missing = json.loads(project("list --missing --backend chip --cases on_chip --json").stdout)
    assert {each["op"]: each["calls"] for each in missing} == calls

    done = project("run --device chip --verify train.py chip")
    assert (done.returncode, "finished" in done.stdout) == (1, False), done.stderr
    assert "WRONG aten.tanh, in the module 1.squash (Tanh)" in done.stdout
    assert "phikernels_chip.kernels.tanh" in done.stdout
    assert "torch (host fallback)" in done.stdout
    done = project(done.stdout.partition("repeat it with: phikernels ")[2].splitlines()[0])
    assert (done.returncode, "is nan, expected" in done.stdout) == (1, True), done.stdout


def test_verify_names_the_module_of_a_wrong_backward_kernel_on_cpu_tensors(project):
    kernel = 'phi.register_kernel("aten.threshold_backward", backend="chip", dtypes="float32")'
    done = project("run --backend chip --verify train.py cpu", f"{kernel}(lambda ctx, grad_output, self, **a: self)")
    assert done.returncode == 1
    assert "in the backward pass of the module 3 (ReLU)" in done.stdout, done.stdout + done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()[-2:]} == {"chip", "torch"}


def test_a_plugin_loads_without_torch_and_is_refused_once_a_kernel_meets_its_schema(project):
    code = """if 1:
        import sys, phikernels as phi
        listed = "aten.cos" in {each.key.op for each in phi.kernels()}
        print(phi.ops.relu(phi.tensor([-1.0], place="chip")).place, listed, "torch" in sys.modules)
        print(phi.kernels(backend="chip"))
    """
    kernels = "".join(
        f'phi.register_kernel("aten.{name}", backend="chip", dtypes="float32")(lambda ctx, x: x)\n'
        for name in ("sinn", "cos")
    )
    done = project("", kernels, python=("-c", code))
    assert done.stdout == "chip:0 True False\n[]\n"
    assert "did you mean aten.sin" in done.stderr
    assert "aten::cos(Tensor self) -> Tensor" in done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nowhere.py", "there is no file"),
        (f"run --backend acne {__file__}", "unknown backend"),
        (f"run --device ship {__file__}", "unknown place"),
        ("list --cases calls", "--cases needs --missing"),
        ("list --missing --backend cpu --cases nowhere", "does not exist"),
    ],
)
def test_a_mistake_is_named(command, message, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    result = CliRunner().invoke(main, command.split())
    assert (result.exit_code, message in result.output) == (2, True), result.output
