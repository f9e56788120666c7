"""Runs the cpu backend's conformance checks with every array of every loop placed against a protected page.

    python guarded_run.py DTYPE...

A read or write one byte out of bounds ends the process. It prints the name of each loop that ran.
"""

import ctypes
import functools
import gc
import mmap
import sys

import numpy as np

import phikernels as phi
from phikernels.testing import checks
from phikernels_cpu.primitives import scatter
from phikernels_cpu.runtime import threads
from phikernels_cpu.simd.compiler import Loop

PAGE = mmap.PAGESIZE
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
loops_run = set()


@functools.lru_cache(maxsize=512)
def fenced_pages(pages, _):
    """Memory between two pages that may not be touched. It is reused, since mapping it takes longer than most loops."""
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * PAGE), np.uint8)
    for start in (0, (pages + 1) * PAGE):
        assert mprotect(memory.ctypes.data + start, PAGE, 0) == 0
    return memory


def fenced(array, at_end, number=0):
    """A copy that ends on, or starts after, such a page. It lasts until the next copy with this number."""
    pages = -(-array.nbytes // PAGE)
    start = PAGE + (pages * PAGE - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, fenced_pages(pages, number), start)
    copy[...] = array
    return copy


def with_fences(value, at_end, copies):
    if isinstance(value, np.ndarray):
        if id(value) not in copies:
            copies[id(value)] = (value, fenced(value, at_end, len(copies)))
        return copies[id(value)][1]
    if isinstance(value, tuple):
        parts = [with_fences(part, at_end, copies) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def run_fenced(loop, *arguments):
    loops_run.add(loop.function.__name__)
    for at_end in (False, True):
        copies = {}
        result = loop._for(arguments)(*with_fences(arguments, at_end, copies))
    for original, copy in copies.values():
        if original.tobytes() != copy.tobytes():
            original[...] = copy
    return result


def main(dtypes):
    # Numba's compiler would set the collector off often.
    gc.set_threshold(20_000)
    Loop.__call__ = run_fenced
    Loop.over_range = lambda loop, *arguments: functools.partial(run_fenced, loop, *arguments)
    # Jobs are cut as for several threads, but run in turn, since each writes its arrays back whole.
    threads.WORK_PER_THREAD = 2000
    threads._pool = refuse_work
    suits_one_pass = scatter.suits_one_pass

    def choose(*arguments):
        asked.append(arguments)
        return not sorting and suits_one_pass(*arguments)

    scatter.suits_one_pass = choose
    with phi.options(threads=2):
        for check in checks("cpu"):
            if check.key.dtype.name in dtypes:
                asked, sorting = [], False
                require_pass(check)
                # Samples are small, so they reach the loops for a sorted index only if they are sent there.
                if asked:
                    sorting = True
                    require_pass(check)
    print(*sorted(loops_run))


def require_pass(check):
    result = check.run(effort=0)
    assert result.status == "passed", result.reason


def refuse_work(workers):
    raise RuntimeError("no pool")


if __name__ == "__main__":
    main(sys.argv[1:])
