import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi
from phikernels.registry.tables import registry
from phikernels.testing.cases import case_of


def relu(ctx, x):
    return np.maximum(x.data, 0)


def row_of(output, op):
    return next(re.split(r"\s{2,}", line)[1:] for line in output.splitlines() if line.startswith(f"{op} "))


def test_the_matrix_tells_every_outcome_apart(acme, cli):
    acme("relu", ["float32", "int16"])(relu)
    acme("relu", ["float16"], supports=lambda x: "too coarse")(relu)
    acme("relu", ["float64"], supports=lambda x: None if x.ndim == 1 else "only vectors")(relu)
    acme("add")(lambda ctx, x, y: x.data - y.data)
    result = cli("check", "--backend", "acme")
    assert result.exit_code == 1
    assert row_of(result.output, "acme") == ["float16", "float32", "float64", "int16"]
    assert row_of(result.output, "add") == ["not registered", "failed", "not registered", "not registered"]
    assert re.fullmatch(r"declined;passed;passed \d+, declined \d+;unchecked", ";".join(row_of(result.output, "relu")))
    assert "too coarse" in result.output


def test_a_cell_is_not_passed_while_one_of_its_layouts_is_unchecked(acme, cli, on_reference):
    for layout in ("any", "ndhwc"):
        acme("mode", layout=layout)(lambda ctx, x, **attrs: on_reference("mode", x, **attrs))
    assert row_of(cli("check", "--backend", "acme").output, "mode") == ["unchecked"]


def test_a_failure_is_saved_and_replays_until_it_is_mended(acme, cli):
    broken = acme("relu", ["bfloat16"])(lambda ctx, x: np.abs(x.data))
    assert cli("check", "--backend", "acme").exit_code == 1
    assert [path.name for path in Path("phikernels-failures").iterdir()] == ["relu-acme-any-bfloat16.npz"]
    assert cli("check", "--backend", "acme", "--cases", "phikernels-failures").exit_code == 1

    phi.unregister_kernel(broken)
    acme("relu", ["bfloat16"])(lambda ctx, x: relu(ctx, x).astype(x.dtype))
    assert cli("check", "--backend", "acme", "--cases", "phikernels-failures").exit_code == 0


def test_a_failure_is_reported_even_if_it_cannot_be_saved(acme, cli):
    acme("relu")(lambda ctx, x: np.abs(x.data))
    Path("file").touch()
    result = cli("check", "--backend", "acme", "--save", "file")
    assert result.exit_code == 1
    assert "expected 0.0" in result.output
    assert "could not be saved" in result.output


def test_by_default_every_backend_that_can_run_is_checked_and_nothing_is_written(acme, cli):
    phi.register_backend(phi.Backend("away", place="cpu", probe=lambda: "no licence"))
    acme("relu")(relu)
    result = cli("check", "--op", "relu")
    assert result.exit_code == 0
    for line in ("acme: 1 kernel, 1 passed", "reference: 12 kernels, 12 passed", "away is unavailable: no licence"):
        assert line in result.output
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("check --backend away", 1, "away is unavailable: no licence"),
        ("check --backend acme", 1, "Nothing was checked on acme"),
        ("check --backend acme --backend reference --op relu", 1, "Nothing was checked on acme"),
        ("check --backend empty", 1, "Nothing was checked on empty"),
        ("check --op nothing", 1, "Nothing was checked for the ops that match 'nothing'"),
        ("check --cases .", 1, "Nothing was checked from ."),
        ("check --cases nowhere", 2, "nowhere does not exist"),
        ("check --backend acne", 2, "did you mean acme"),
        ("bench --backend acne", 2, "did you mean acme"),
        ("bench --backend away", 2, "away is unavailable: no licence"),
        ("bench --op nothing", 2, "nothing to time"),
        ("bench --dtype text", 2, "--dtype must be a numeric dtype"),
    ],
)
def test_doing_nothing_is_never_a_success(arguments, status, message, acme, cli):
    phi.register_backend(phi.Backend("away", place="cpu", probe=lambda: "no licence"))
    phi.register_backend(phi.Backend("empty", place="cpu"))
    acme("relu", supports=lambda x: "never")(relu)
    result = cli(*arguments.split())
    assert (result.exit_code, message in result.output) == (status, True), result.output


def test_bench_times_each_backend_on_its_own_kernel(acme, cli):
    shapes = []
    acme("relu")(lambda ctx, x: shapes.append(x.shape) or relu(ctx, x))
    rows = json.loads(cli("bench", "--op", "relu*", "--backend", "acme", "--backend", "reference", "--json").output)
    assert [(row["op"], row["backend"]) for row in rows] == [
        ("relu", "acme"),
        ("relu", "reference"),
        ("relu_grad", "reference"),
    ]
    assert all(row["seconds"] > 0 for row in rows)
    assert len(shapes) > rows[0]["calls"] >= 3


@pytest.mark.parametrize("op", [op for op in registry.ops.values() if op.samples], ids=lambda op: op.name)
def test_every_built_in_op_has_large_valid_workloads(op):
    workloads = list(op.workload_calls(np.dtype("float32")))
    assert workloads
    for _, (tensors, attrs) in workloads:
        assert phi.explain(op.name, *tensors, **attrs).kernel
        assert case_of(op, (tensors, attrs)).size > 100_000


def test_the_kit_imports_without_pytest():
    code = "import sys, phikernels.testing; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.usefixtures("full_effort")
def test_the_report_says_what_was_covered_and_what_was_not(acme, cli):
    acme("relu", ["float32", "float64"])(relu)
    output = cli("check", "--backend", "acme", "--dtype", "float32").output
    for text in ("acme: 1 kernel, 1 passed", "1 to 70,001 columns of x", "updates in place", "they need --deep"):
        assert text in output


def test_the_printed_command_repeats_a_failure(acme, cli):
    acme("relu")(lambda ctx, x: np.abs(x.data))
    output = cli("check", "--backend", "acme", "--save", "it's here").output
    again = cli(*shlex.split(re.search("repeat it with: phikernels (.*)", output)[1]))
    assert (again.exit_code, "1 case file, 1 failed" in again.output) == (1, True)


def test_progress_moves_within_one_check_on_a_terminal(acme, cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("phikernels.cli.check.REFRESH_SECONDS", -1)
    acme("relu")(relu)
    for timeout in (0, 60):
        assert "relu (acme, any, float32), step 9" in cli("check", "--backend", "acme", "--timeout", timeout).stderr


def test_bench_gives_the_bandwidth(cli):
    arguments = "bench", "--backend", "reference", "--op", "add", "--shape", "100x8", "--shape", "100x8"
    (row,) = json.loads(cli(*arguments, "--json").output)
    assert (row["bytes"], row["gb_per_s"]) == (9600, pytest.approx(9600 / row["seconds"] / 1e9))
    assert cli(*arguments).output.split()[:3] == ["op", "workload", "GB/s"]


def test_list_and_show_mark_a_kernel_that_is_not_deterministic(acme, cli):
    acme("relu", ["float32"], deterministic=False)(relu)
    acme("relu", ["float64"])(relu)
    for command in (["list", "relu"], ["show", "relu"]):
        assert cli(*command).output.count("not deterministic") == 1
    records = json.loads(cli("list", "--backend", "acme", "--json").output)
    assert [each.get("deterministic") for each in records] == [False, None]
