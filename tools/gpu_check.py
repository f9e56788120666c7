"""Checks the CUDA backend on this machine's GPU, in order of importance. docs/cuda.md says how to use it."""

import contextlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TextIO

import click

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
# An interrupted pytest uses this time to print the failures that it has seen.
GRACE_SECONDS = 4
PACKAGES = ("phikernels", "cupy", "torch", "triton", "spconv", "numpy", "nvidia-cuda-nvrtc", "nvidia-cublas")
PYTEST = ("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider")
# Each worker opens a context on the GPU.
PARALLEL = ("-n", "auto", "--maxprocesses", "16")
SANITIZER = ("compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool")
# The shim is too slow for the whole table, so it runs a row of each kind.
REHEARSED_ROWS = ("*16 channels, float16, batch 1", "max-pool", "graph mean", "sequence max", "mode, axis 0, 256*")
# Without this, the bridge's tests would all skip and so pass.
REQUIRE_TORCH_CUDA = "import torch; assert torch.cuda.is_available(), 'this build of torch cannot use a GPU'"
# The parts in order of importance, with the share of the time that is set aside for each. The first run on a machine
# compiles every kernel and nobody knows how long that takes, so a part may also have all that is not set aside.
SHARES = {"demo": 0.05, "tests": 0.2, "bridge": 0.15, "sanitizer": 0.1, "benchmark": 0.15}

Command = Sequence[str]


def commands_for(data: Path | None, scan: Path | None, on_shim: bool) -> dict[str, list[Command]]:
    """List each part's commands, which run side by side. `scan` is the demo's."""
    # Tests install the shim themselves when there is no GPU. Other programs are started inside it.
    program = (PYTHON, "-m", "cuda_shim") if on_shim else (PYTHON, "-m")
    demo = (*program, "phikernels", "demo", "--place", "gpu", *([str(scan)] if scan else []))
    benchmark = (*program, "tools.benchmark", "--place", "gpu")
    tests = (PYTHON, *PYTEST, *PARALLEL, "tests/cuda", "tests/ops", "-k", "cuda and not hostonly")
    bridge = (PYTHON, *PYTEST, *PARALLEL, "tests/bridge", "-k", "cuda")
    selection = (PYTHON, *PYTEST, "tests/cuda/test_sanitizer_selection.py")
    if on_shim:
        return {
            "demo": [demo],
            "tests": [tests],
            # torch cannot use the shim.
            "bridge": [(PYTHON, *PYTEST, "tests/bridge", "--collect-only")],
            "sanitizer": [selection],
            "benchmark": [(*benchmark, "--scale", "0.01", "--rounds", "1", "--only", row) for row in REHEARSED_ROWS],
        }
    return {
        "demo": [demo],
        "tests": [tests],
        "bridge": [bridge, (PYTHON, "-c", REQUIRE_TORCH_CUDA)],
        "sanitizer": [(*SANITIZER, tool, *selection) for tool in ("memcheck", "racecheck", "synccheck")],
        "benchmark": [(*benchmark, "--rounds", "2", *(["--data", str(data)] if data else []))],
    }


def write_small_scan(path: Path) -> None:
    """Write a scan for the shim, which would take many minutes over a whole one."""
    import numpy as np

    from phikernels.datasets import street_scene

    np.save(path, street_scene(points=600)[0])


def use_this_checkout(scratch: Path) -> None:
    """Make this process and its children run the code here, which need not be installed: a GPU may have no network."""
    with (ROOT / "pyproject.toml").open("rb") as file:
        backends = tomllib.load(file)["project"]["entry-points"]["phikernels"]
    paths = [ROOT, ROOT / "plugins"]
    if not any(point.name == "cuda" for point in metadata.entry_points(group="phikernels")):
        # Backends are found by entry point, and a source tree has none.
        (record := scratch / "phikernels-0.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: phikernels\nVersion: 0\n")
        lines = [f"{name} = {module}" for name, module in backends.items()]
        (record / "entry_points.txt").write_text("\n".join(["[phikernels]", *lines]))
        paths.append(scratch)
    sys.path[:0] = map(str, paths)
    os.environ["PYTHONPATH"] = os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get("PYTHONPATH")])])


def describe_machine() -> str:
    installed = {(each.name.lower().replace("_", "-"), each.version) for each in metadata.distributions()}
    lines = [f"Python {platform.python_version()} on {platform.platform()}, with {os.cpu_count()} processors"]
    lines += sorted(f"{name} {version}" for name, version in installed if name.startswith(PACKAGES))
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        lines.append(subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.strip())
    return "\n".join(lines)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End a command with all its children, politely at first."""
    for how in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, how)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)


def run_commands(commands: Sequence[Command], environment: dict[str, str], seconds: float, log: TextIO) -> str:
    """Run commands side by side for at most `seconds`, with their output going straight to `log`. Return a verdict."""
    if missing := [command[0] for command in commands if not shutil.which(command[0])]:
        return f"not run, as {missing[0]} is not on the PATH"
    deadline, processes = time.monotonic() + seconds, []
    try:
        for command in commands:
            print("$", subprocess.list2cmdline(command), file=log, flush=True)
            processes.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
            )
        statuses = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
    except subprocess.TimeoutExpired:
        return "stopped at its time limit"
    finally:
        for process in processes:
            if process.poll() is None:
                _stop(process)
    return next((f"failed with status {status}" for status in statuses if status), "passed")


def _environment(name: str, on_shim: bool) -> dict[str, str]:
    # Tests must not fall back to the shim. Without CuPy's pool, the sanitizer sees where each array ends.
    require_gpu = "" if on_shim else "unpooled" if name == "sanitizer" else "1"
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PHIKERNELS_REQUIRE_GPU": require_gpu}
    if name in ("tests", "bridge"):
        # There is a worker for each core already.
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if on_shim:
        paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "", "PHIKERNELS_DATA": ""}
    return environment


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SHARES)))
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="gpu-check",
    show_default=True,
    help="The folder for summary.txt and each part's log.",
)
@click.option(
    "--data",
    envvar="PHIKERNELS_DATA",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="The folder of real scans and graphs that the benchmark takes. Without one, inputs are generated.",
)
@click.option("--seconds", type=click.IntRange(1), default=560, show_default=True, help="The time for all the parts.")
@click.option("--shim", is_flag=True, help="Rehearse on the host shim, with small inputs. This says nothing of a GPU.")
def main(names: tuple[str, ...], out: Path, data: Path | None, seconds: int, shim: bool) -> None:
    """Run the named parts, or all of them, each under a time limit. Exit with status 1 unless all pass."""
    deadline = time.monotonic() + seconds
    shares = {name: share for name, share in SHARES.items() if name in names or not names}
    out.mkdir(parents=True, exist_ok=True)
    use_this_checkout(Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory())))

    def report(line: str) -> None:
        click.echo(line)
        with (out / "summary.txt").open("a", encoding="utf-8") as summary:
            print(line, file=summary)

    report(f"{time.strftime('%Y-%m-%d %H:%M:%S')}{', a rehearsal on the host shim' * shim}\n{describe_machine()}")
    from phikernels_cuda.runtime import problem

    if not shim and (reason := problem()):
        report(f"No part was run: {reason}")
        sys.exit(1)

    scan = data and next(data.glob("street_scan.npy"), None)
    if shim and "demo" in shares:
        write_small_scan(scan := out.resolve() / "small_scan.npy")
    commands, set_aside, verdicts = commands_for(data, scan, shim), sum(shares.values()), []
    for name, share in shares.items():
        start, path = time.monotonic(), out / f"{name}.log"
        set_aside -= share
        limit = deadline - start - set_aside * seconds
        path.write_text("")
        with path.open("a", encoding="utf-8") as log:
            verdicts.append(run_commands(commands[name], _environment(name, shim), limit, log))
        last_line = path.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        report(f"{name}: {verdicts[-1]} ({time.monotonic() - start:.0f} of {limit:.0f} s; {path})\n    {last_line}")
    sys.exit(set(verdicts) != {"passed"})


if __name__ == "__main__":
    main()
