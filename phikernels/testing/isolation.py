"""Runs tasks in a child process, so that a kernel that crashes or hangs costs only its own task.

The child is forked, so it has every op, backend and kernel that the parent registered. One child runs task after
task, and a new one is started only after a failure.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from phikernels.errors import PhiError

T = TypeVar("T")

CAN_FORK = hasattr(os, "fork")
# `reference` may be this much slower than the kernel that the timeout is meant for.
HELPER_PATIENCE = 10

# In a child, its end of the pipe.
_parent: Connection | None = None
# What to call on each announcement of a task that runs in this process.
_listener: ContextVar[Callable[[], None] | None] = ContextVar("listener", default=None)


class Stopped(NamedTuple):
    """The outcome of a task that did not return. `doing` is what it last gave to `announce`."""

    reason: str
    doing: Any
    # Whether it ended the process by its own fault, and did not hang.
    has_crashed: bool = False


def announce(describe: Callable[[], Any]) -> None:
    """Tell the parent, if there is one, what is about to be tried. This restarts the clock."""
    if _parent:
        # The parent unpickles it only if the task does not return.
        _parent.send(("doing", pickle.dumps(describe())))
    elif listener := _listener.get():
        listener()


def still_running() -> None:
    """Restart the clock."""
    if _parent:
        _parent.send(("running", None))


@contextlib.contextmanager
def waiting_for(helper: str) -> Iterator[None]:
    """Within the block, blame a crash on `helper`, if one is named, and allow it more time than the task has."""
    if _parent:
        _parent.send(("running", helper))
    try:
        yield
    finally:
        still_running()


def isolated(
    tasks: Sequence[Callable[[], T]],
    timeout: float | None,
    has_failed: Callable[[T], bool] = lambda outcome: False,
    on_case: Callable[[], None] | None = None,
) -> Iterator[T | Stopped]:
    """Yield the outcome of each task. Without a `timeout` in seconds, the tasks run in this process.

    A task that failed may have damaged memory or its device's state, so the next one gets a new child. `on_case` is
    called in this process for each announcement.
    """
    if not timeout or not CAN_FORK:
        yield from (_here(task, on_case) for task in tasks)
        return
    context = multiprocessing.get_context("fork")
    done = 0
    while done < len(tasks):
        receiver, sender = context.Pipe()
        child = context.Process(target=_work, args=(tasks[done:], sender))
        child.start()
        try:
            sender.close()
            is_sound = True
            while is_sound and done < len(tasks):
                outcome = _outcome(child, receiver, timeout, on_case)
                is_sound, done = not isinstance(outcome, Stopped) and not has_failed(outcome), done + 1
                yield outcome
        finally:
            child.kill()
            child.join()
            receiver.close()


def _here(task: Callable[[], T], on_case: Callable[[], None] | None) -> T:
    token = _listener.set(on_case)
    try:
        return task()
    finally:
        _listener.reset(token)


def _outcome(child: Any, pipe: Connection, timeout: float, on_case: Callable[[], None] | None) -> Any:
    """Let the child start its next task, and wait for the end of it."""
    doing, helper, limit = pickle.dumps(None), None, timeout
    try:
        pipe.send(None)
        while pipe.poll(limit):
            kind, content = pipe.recv()
            if kind == "returned":
                return content
            if kind == "raised":
                raise content
            doing, helper = (content, None) if kind == "doing" else (doing, content)
            if on_case and kind == "doing":
                on_case()
            limit = timeout * (HELPER_PATIENCE if helper else 1)
    except (EOFError, OSError):
        child.join(timeout)
    reason = f"{helper or 'it'} {_how_it_ended(child.exitcode, limit)}"
    return Stopped(reason, pickle.loads(doing), has_crashed=child.exitcode is not None and not helper)


def _how_it_ended(status: int | None, timeout: float) -> str:
    if status is None:
        return f"hung: there was no result after {timeout:g} seconds, which is the timeout"
    if status >= 0:
        return f"crashed the process, which exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"crashed the process with {names.get(-status, -status)} ({signal.strsignal(-status)})"


def _work(tasks: Sequence[Callable[[], Any]], pipe: Connection) -> None:
    global _parent
    _parent = pipe
    # The parent answers Ctrl-C, and its standard output may be JSON.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for task in tasks:
        pipe.recv()
        try:
            message = "returned", task()
        except PhiError as error:
            message = "raised", error
        sys.stderr.flush()
        pipe.send(message)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
