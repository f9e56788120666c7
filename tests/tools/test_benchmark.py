import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import phikernels as phi

ROOT = Path(__file__).parents[2]
races = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "benchmark" / "races.py")))


def benchmark(*arguments):
    command = [sys.executable, "-m", "tools.benchmark", "--scale", "0.02", "--rounds", "1", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def entrant(name, answer, needs="numpy"):
    return races.Entrant(name, needs, lambda: {"warm": races.Run(lambda: np.array([answer]))})


def refusing(name):
    def prepare():
        raise RuntimeError("built for the CPU alone\nand more")

    return races.Entrant(name, "numpy", prepare)


def test_a_row_is_checked_timed_and_saved(tmp_path, monkeypatch):
    monkeypatch.delenv("PHIKERNELS_DATA", raising=False)
    done = benchmark("--only", "sequence sum", "--json", tmp_path / "results.json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| Sequence SUM | backward |" in done.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert [(result["phase"], result["disagreeing"]) for result in results] == [("warm", []), ("backward", [])]
    assert {"phikernels", "NumPy"} <= set(results[0]["seconds"])


def test_a_glob_that_matches_no_row_is_a_usage_error():
    done = benchmark("--only", "nothing*")
    assert done.returncode == 2
    assert "no workload's title matches 'nothing*'" in done.stderr


def test_a_report_with_no_folder_is_refused_before_the_run(tmp_path):
    done = benchmark("--json", tmp_path / "absent" / "results.json")
    assert (done.returncode, done.stdout, "absent does not exist" in done.stderr) == (2, "", True)


def test_a_bad_edge_list_is_a_usage_error_that_names_the_line(tmp_path):
    (tmp_path / "github_edges.csv").write_text("0,1\n#N/A,2\n")
    done = benchmark("--only", "sequence sum", "--data", tmp_path)
    assert (done.returncode, "github_edges.csv, line 2" in done.stderr) == (2, True)


def test_a_peer_with_another_answer_is_named():
    race = races.Race("One", [entrant(races.OURS, 1.0), entrant("right", 1.0), entrant("wrong", 1.001)])
    (result,) = races.run_race(race, races.line_up(race)[0], "cpu", races.Limits(1, 1), rounds=1)
    assert result.disagreeing == ["wrong"]


def test_a_peer_that_is_absent_or_refuses_sits_out_with_its_reason():
    race = races.Race("One", [entrant(races.OURS, 1.0), entrant("absent", 1.0, "no_such_peer"), refusing("refusing")])
    ready, absent = races.line_up(race)
    assert list(ready) == [races.OURS]
    assert absent == {
        "absent": "no_such_peer is not installed",
        "refusing": "RuntimeError in One: built for the CPU alone",
    }


def test_our_own_failure_ends_the_run():
    with pytest.raises(RuntimeError, match="built for the CPU alone"):
        races.line_up(races.Race("One", [refusing(races.OURS)]))


def test_only_jobs_that_threads_would_share_count_as_parallel():
    small, large = np.ones(10, np.float32), np.ones(4_000_000, np.float32)
    with phi.options(backends=["cpu"], threads=1):
        assert races.serial_share(lambda: phi.ops.relu(small)) == 1
        assert 0 < races.serial_share(lambda: phi.ops.relu(large)) < 1


ROWS = [
    (["--models", "--only", "*u-net"], 1),
    (["--models", "--only", "*folded"], 1),
    (["--only", "small scatter, 100*"], 1),
    (["--only", "*molecules"], 5),
]


@pytest.mark.parametrize(("row", "steps"), ROWS, ids=str)
def test_a_row_through_pytorch_agrees_with_its_peer(row, steps, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.delenv("PHIKERNELS_DATA", raising=False)
    done = benchmark("--threads", 1, *row)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| step |") == steps
