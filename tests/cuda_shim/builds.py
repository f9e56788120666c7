"""Compiles kernel files with g++, and launches them through the scheduler."""

import ctypes
import functools
import os
import platform
import re
import subprocess
from pathlib import Path

from cuda_shim import cache

HERE = Path(__file__).parent
COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
KERNEL_FLAGS = (
    *(
        "-O1",
        "-march=native",
        "-fno-strict-aliasing",
        "-fwrapv",
        "-fno-exceptions",
        "-fno-gnu-unique",
        "-fno-plt",
        "-Wl,-Bsymbolic",
    ),
    # Every load and store calls a hook, which the scheduler answers in place of the sanitizers' own libraries.
    *("-fsanitize=kernel-address,alignment,integer-divide-by-zero", "-nodefaultlibs"),
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0"),
)
EACH_PARAMETER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_ulong)


@functools.cache
def toolchain():
    """g++'s predefined macros, which name its version and every feature of this processor, and the C library."""
    return subprocess.check_output(["g++", "-march=native", "-dM", "-E", "-xc++", os.devnull]), platform.libc_ver()


def build(source, *flags, libraries=()):
    """Return the path of a shared library."""
    command = ["g++", *COMMON_FLAGS, *flags, "-xc++", "-", "-xnone", *libraries]

    def make(output):
        done = subprocess.run([*command, "-o", output], input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr

    return str(cache.made_once((toolchain(), command, source), ".so", make))


@functools.cache
def scheduler_path():
    return build((HERE / "scheduler.cpp").read_text(), "-O2", "-fno-semantic-interposition", "-Wl,-Bsymbolic-functions")


@functools.cache
def scheduler():
    # PyDLL keeps the interpreter's lock, so launches from several threads take turns.
    launch = ctypes.PyDLL(scheduler_path()).launch
    launch.restype = ctypes.c_char_p
    return launch


def build_kernels(source):
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", source, re.MULTILINE))
    whole = (HERE / "cuda.h").read_text() + source + (HERE / "ptx.h").read_text() + exports
    return build(whole, *KERNEL_FLAGS, libraries=(scheduler_path(), "-lm", "-lc", "-lgcc"))


class HostKernel:
    def __init__(self, path, name):
        library = ctypes.PyDLL(path)
        self.name, self.entry = name, library[f"run_{name}"]
        # Each parameter's C++ type and size.
        self.parameters = []
        library[f"describe_{name}"](EACH_PARAMETER(self._add_parameter))
        self.own_memory = (ctypes.c_size_t * 4)()
        library.own_memory(self.own_memory)

    def _add_parameter(self, signature, size):
        self.parameters.append((re.search(r"V = (.*)\]", signature.decode())[1], size))

    def run(self, blocks, threads, values, ranges, backwards):
        """`values` has each argument's bytes, and `ranges` the device memory that the kernel may touch."""
        padded = [value.ljust(-(-len(value) // 8) * 8, b"\0") for value in values]
        storage = ctypes.create_string_buffer(b"".join(padded), sum(map(len, padded)) + 8 * len(values) + 32)
        start, pointers = ctypes.addressof(storage), (ctypes.c_size_t * len(values))()
        for position, value in enumerate(padded):
            pointers[position], start = start, start + len(value)
        own = [(ctypes.addressof(each), ctypes.addressof(each) + ctypes.sizeof(each)) for each in (storage, pointers)]
        bounds = [*self.own_memory, *(bound for pair in (*ranges, *own) for bound in pair)]
        allowed = (ctypes.c_size_t * len(bounds))(*bounds)
        if fault := scheduler()(self.entry, pointers, blocks, threads, allowed, len(bounds) // 2, backwards):
            raise AssertionError(f"{self.name}: {fault.decode()}")
