import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cpu.workload import RELU

import phikernels_cpu
from phikernels.core import disk_cache as cache

# Permissions do not stop root, so this refuses the writes with which each folder is tried.
READ_ONLY = """
import os, tempfile
def refuse(*arguments, **keywords):
    raise OSError(30, "Read-only file system")
os.makedirs = tempfile.TemporaryFile = refuse
"""


def copy_of_backend(folder):
    """Copy the sources with new file times, and return the prelude that makes a program import them."""
    source, ignored = Path(phikernels_cpu.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, folder / "phikernels_cpu", ignore=ignored, copy_function=shutil.copyfile)
    return f"import sys; sys.path.insert(0, {str(folder)!r})"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_loop_is_compiled_once_and_once_more_after_damage(python, tmp_path):
    def run():
        return python("-c", RELU, NUMBA_CACHE_DIR=str(tmp_path)).stderr

    assert "compiling" in run()
    (file,) = tmp_path.rglob("*.nbc")
    assert run() == ""
    file.write_bytes(b"")
    assert "compiling" in run()
    assert run() == ""


def test_processes_that_fill_one_cache_at_once_each_get_their_own_code(python, tmp_path):
    dtypes = ["float16", "float32", "float64"]

    def run(*order):
        return python("-c", RELU, *order, NUMBA_CACHE_DIR=str(tmp_path))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda order: run(*order), [dtypes, dtypes[::-1]]))
    assert len(list(tmp_path.rglob("*.nbc"))) == len(dtypes)
    assert run(*dtypes).stderr == ""


NAMES = """
from phikernels_cpu import loops
from phikernels_cpu.simd.fingerprints import fingerprint
for loop in (loops.elementwise.combine, loops.pool.fold_pairs, loops.conv.convolve):
    print(fingerprint(loop.function, ()))
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("loops/pool.py", "import enum", "# A comment moves every line.\nimport enum", [False, False, False]),
        ("loops/pairs.py", "size >> 1", "size // 2", [False, True, True]),
        ("loops/segments.py", "LOOKAHEAD = 16", "LOOKAHEAD = 8", [False, True, False]),
        ("loops/elementwise.py", "    COPY = ", "    NEW = enum.auto()\n    COPY = ", [True, False, False]),
        ("simd/tiles.py", "align=1", "align=4", [False, False, True]),
        ("simd/conversions.py", "0x7FC0", "0x7FC1", [True, True, True]),
    ],
)
def test_an_edit_renames_only_the_loops_that_depend_on_it(python, tmp_path, file, old, new, changed):
    prelude = copy_of_backend(tmp_path / "clone")
    edit(tmp_path / "clone" / "phikernels_cpu" / file, old, new)
    before, after = (python("-c", start + NAMES).stdout.split() for start in ("", prelude))
    assert [a != b for a, b in zip(before, after, strict=True)] == changed


def test_a_cache_filled_at_build_time_is_read_when_the_installation_is_read_only(python, tmp_path):
    prelude = copy_of_backend(tmp_path / "image")
    assert "compiling" in python("-c", prelude + RELU, NUMBA_CACHE_DIR="").stderr
    elsewhere = {"HOME": str(tmp_path / "nobody"), "NUMBA_CACHE_DIR": str(tmp_path / "empty")}
    assert python("-c", prelude + READ_ONLY + RELU, **elsewhere).stderr == ""


def test_calls_succeed_when_the_cache_has_nowhere_to_live(python, tmp_path):
    nowhere = {"NUMBA_CACHE_DIR": "", "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    ahead = "from phikernels.cli.compile import *; print(attempt(Task(Target('cpu'), 'relu', 'float32')))"
    done = python("-c", copy_of_backend(tmp_path) + READ_ONLY + RELU + ahead, **nowhere)
    assert done.stdout.startswith("cpu\nOSError: compiled loops cannot be saved (none of ")
    assert "compiling" in done.stderr


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:40] + b"?" + data[41:]])
def test_a_truncated_or_altered_file_is_not_loaded(tmp_path, damage):
    disk, content = cache.DiskCache([tmp_path]), bytes(range(256))
    disk.save("loop", content)
    assert disk.load("loop") == content
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert disk.load("loop") is None


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_write_that_fails_halfway_leaves_no_file(python, tmp_path):
    script = """
import os, pathlib, resource
from phikernels import DiskCache
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
disk = DiskCache([pathlib.Path("cache")])
disk.save("loop", os.urandom(1000))
print(disk.failure)
"""
    assert python("-c", script).stdout == "cache: File too large\n"
    assert list((tmp_path / "cache").iterdir()) == []


def test_a_saved_file_has_the_permissions_of_any_other_new_file(tmp_path):
    cache.DiskCache([tmp_path]).save("loop", b"code")
    (tmp_path / "other").touch()
    assert len({stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}) == 1


def test_the_oldest_files_are_deleted_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    disk = cache.DiskCache([tmp_path])
    for age, name in enumerate("abcd"):
        disk.save(name, os.urandom(1000))
        os.utime(tmp_path / f"{name}.nbc", (age, age))
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["c", "d"]
