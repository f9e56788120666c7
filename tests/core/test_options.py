import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from core.mocks import X, register, run_python, server

import phikernels as phi
from phikernels.dispatcher import settings


@pytest.fixture
def threads_seen(scale):
    register(lambda ctx, x: np.full(2, ctx.threads, np.float32))
    return lambda: scale(X).numpy()[0]


def test_options_nest_and_are_restored_even_by_an_exception(threads_seen):
    with phi.options(threads=101):
        with phi.options(fallback="allow"):
            assert threads_seen() == 101
        with pytest.raises(KeyError), phi.options(threads=102):
            assert threads_seen() == 102
            raise KeyError
        assert threads_seen() == 101


def test_another_thread_sees_neither_options_nor_traces(threads_seen):
    def on_its_own():
        with phi.options(threads=102):
            return threads_seen()

    default = threads_seen()
    with phi.options(threads=101), phi.trace() as calls, ThreadPoolExecutor(1) as pool:
        assert [pool.submit(job).result() for job in (threads_seen, on_its_own)] == [default, 102]
        assert (threads_seen(), len(calls)) == (101, 1)


def test_interleaved_tasks_keep_their_own_options(threads_seen):
    async def task(threads):
        with phi.options(threads=threads):
            await asyncio.sleep(0)
            return threads_seen()

    async def both():
        return await asyncio.gather(task(101), task(102))

    assert asyncio.run(both()) == [101, 102]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"backends": ["refrence"]}, "backends: unknown backend 'refrence'; did you mean reference"),
        ({"backends": []}, "backends must name at least one backend"),
        ({"fallback": "never"}, "fallback must be one of warn, allow, error"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"threads": 1.5}, "threads must be an integer"),
        ({"verify": "no"}, "verify must be True or False"),
    ],
)
def test_a_bad_option_is_refused(keywords, message):
    with pytest.raises(phi.InvalidArgumentError, match=message), phi.options(**keywords):
        pytest.fail("the block ran")


def test_one_backend_may_be_given_as_a_string():
    with phi.options(backends="reference"):
        assert server("mode") == "reference"


@pytest.fixture
def setenv(monkeypatch):
    """The environment is read once, so this test gets a first reading of its own."""
    monkeypatch.setattr(settings, "_from_environment", functools.cache(settings._from_environment.__wrapped__))
    return lambda option, value: monkeypatch.setenv(f"PHIKERNELS_{option}", value)


def test_the_environment_sets_defaults_that_options_override(setenv):
    for option, value in {"BACKENDS": "reference, cpu", "FALLBACK": "ERROR", "THREADS": " 3", "VERIFY": "yes"}.items():
        setenv(option, value)
    with phi.options(verify=False):
        assert settings.current() is settings.settings_of(
            ("reference", "cpu"), "error", 3, False, (), None, False, False
        )
    assert settings.current().verify


@pytest.mark.parametrize(
    ("option", "value"),
    [("BACKENDS", "nope"), ("FALLBACK", "1"), ("THREADS", "-1"), ("THREADS", "many"), ("VERIFY", "2")],
)
def test_a_bad_variable_is_named(setenv, option, value):
    setenv(option, value)
    with pytest.raises(phi.InvalidArgumentError, match=f"PHIKERNELS_{option}"):
        phi.explain("mode", X)


@pytest.mark.parametrize("variable", [{"PHIKERNELS_BACKENDS": "reference"}, {"PHIKERNELS_DISABLE_PLUGINS": "cpu,cuda"}])
def test_a_fresh_process_can_be_kept_off_numba(variable):
    source = """
        import sys, phikernels as phi
        with phi.trace() as calls:
            phi.ops.mode([1.0])
        print(calls[0].key.backend, "numba" in sys.modules)
    """
    assert run_python(source, **variable) == "reference False"
