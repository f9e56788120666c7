"""`--deep`. Here 2^20 stands for 2^31, so that the tensors stay small."""

import numpy as np
import pytest
from kit import model_ops
from kit.model_ops import in_precision

from phikernels import testing

WRAP = 2**20


@pytest.fixture(autouse=True)
def small_offsets(monkeypatch):
    monkeypatch.setattr("phikernels.testing.huge.OFFSET", WRAP)


def sums(wrap):
    return lambda x: x.ravel()[np.arange(x.size) % wrap].reshape(x.shape).sum(-1)


def lookup(wrap):
    return lambda table, ids: table.ravel()[(ids[:, None] * table.shape[1] + np.arange(table.shape[1])) % wrap]


@pytest.mark.parametrize("arithmetic", [sums, lookup])
@pytest.mark.parametrize(("wrap", "status"), [(WRAP, "failed"), (2**62, "passed")])
def test_an_offset_that_wraps_round_is_found(arithmetic, wrap, status, acme):
    model_ops.define(arithmetic.__name__, "float32")
    acme(f"m.{arithmetic.__name__}")(in_precision(None, arithmetic(wrap)))
    result = testing.checks("acme")[0].run(effort=0, deep=1e-9)
    assert result.status == status, result
    assert "offsets past 2^31" in (result.reason or "".join(result.covered))


def test_too_little_memory_is_reported(acme, monkeypatch):
    monkeypatch.setattr("phikernels.testing.huge.free_memory", lambda: WRAP)
    model_ops.define("sums", "float32")
    acme("m.sums")(in_precision(None, sums(WRAP)))
    result = testing.checks("acme")[0].run(effort=0, deep=1e-9)
    assert (result.status, "GB of free memory" in result.uncovered[-1]) == ("passed", True)


@pytest.mark.usefixtures("full_effort")
def test_the_search_finds_a_mixture_that_the_plan_lacks_and_finds_it_again(acme, cli):
    model_ops.define("sums", "float32")
    acme("m.sums")(in_precision(None, lambda x: x.sum(-1) + (len(x) > 40 and x.shape[-1] < 8 and abs(x).max() > 99)))
    assert cli("check", "--backend", "acme").exit_code == 0
    first, second = (cli("check", "--backend", "acme", "--effort", 0, "--deep", 600, "--seed", 3) for _ in range(2))
    assert (first.exit_code, "from 41 rows" in first.output) == (1, True)
    assert first.output.partition("cases passed")[0] == second.output.partition("cases passed")[0]


@pytest.mark.parametrize("arguments", ["--deep 1e99", "--deep nan", "--effort inf", "--seed -1", "--deep --cases ."])
def test_a_bad_depth_is_refused(arguments, cli):
    result = cli("check", *arguments.split())
    assert (result.exit_code, arguments.split()[0] in result.output) == (2, True)
