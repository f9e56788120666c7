"""Of the calls that have one signature, `record` keeps those whose values matter."""

import re
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi
from phikernels.testing.casefiles import load_case


@pytest.fixture
def record(cli):
    def run(source):
        Path("script.py").write_text(f"import numpy as np, phikernels as phi\nones = np.ones((4, 8), 'f')\n{source}")
        with phi.options(backends=["reference"]):
            return cli("record", "-o", "calls", "script.py").output

    return run


def saved():
    return [load_case(path) for path in Path("calls").iterdir()]


def test_the_first_the_largest_the_smallest_and_the_first_that_is_not_finite_are_kept(record, cli):
    output = record("for size in (1, 5, 0, -300, 0.01, np.inf, 7, np.nan, 0.1): phi.ops.relu(size * ones)")
    assert sorted(case.inputs[0].data[0, 0] for case in saved()) == [-300, np.float32(0.01), 1, np.inf]
    assert {case.calls for case in saved()} == {9}
    assert re.search(r"\nrelu-float32-4x8-\w+-4 +9 calls +largest x\n", output)
    assert "Saved 4 cases in calls, for 9 calls" in output
    assert "calls that the case stands for: 9" in cli("check", "--backend", "reference", "--cases", "calls").output


def test_a_large_input_does_not_hide_how_another_varies(record):
    record("for size in (2, 3, 9, 1, 4): phi.ops.add(size * ones, 1000 * ones)")
    assert sorted(case.inputs[0].data[0, 0] for case in saved()) == [1, 2, 9]


def test_a_sequence_that_grows_keeps_its_signature(record):
    record("for tokens in range(20, 60): phi.ops.relu(np.ones((1, tokens, 64), 'f'))")
    assert [(case.inputs[0].shape, case.calls) for case in saved()] == [((1, 20, 64), 40)]
