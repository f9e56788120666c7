"""The benchmark's command line."""

import fnmatch
import os
import sys
import warnings
from pathlib import Path

import click

AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def configure_libraries(threads: int, avx2: bool) -> None:
    """Libraries read these as they load, so nothing numerical may be imported before."""
    for override in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(override, None)
    counts = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PHIKERNELS_THREADS")
    os.environ.update(dict.fromkeys(counts, str(threads)))
    # One library's idle workers must stop spinning before the next is timed.
    os.environ.update(KMP_BLOCKTIME="10", OPENBLAS_THREAD_TIMEOUT="24")
    os.environ.update(AVX2_ONLY if avx2 else {})
    warnings.simplefilter("ignore", UserWarning)
    warnings.filterwarnings("default", module="tools.benchmark.inputs")


@click.command()
@click.option(
    "--data",
    envvar="PHIKERNELS_DATA",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with street_scan.npy, kitti_000008.bin and github_edges.csv. Without one, inputs are generated.",
)
@click.option("--place", type=click.Choice(["cpu", "gpu"]), default="cpu", help="Which table to run.")
@click.option("--variants", is_flag=True, help="Run shuffled sites, odd widths and other dtypes instead.")
@click.option("--models", is_flag=True, help="Run published backbones instead of the main table. Use one thread.")
@click.option("--only", default="*", help="A glob for the workloads' titles, in any letter case.")
@click.option("--threads", type=click.IntRange(1), default=2, show_default=True)
@click.option("--avx2", is_flag=True, help="Limit us and the peers to AVX2.")
@click.option("--paddle-sparse", is_flag=True, help="Add Paddle's sparse ops, whose rulebook takes minutes to build.")
@click.option("--scale", type=click.FloatRange(0.01), default=1.0, help="The size of generated inputs.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Save every entrant's time.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Draw the ratios. Needs matplotlib.")
def main(
    data: Path | None,
    place: str,
    variants: bool,
    models: bool,
    only: str,
    threads: int,
    avx2: bool,
    paddle_sparse: bool,
    scale: float,
    rounds: int,
    json_path: Path | None,
    chart: Path | None,
) -> None:
    """Time phikernels and every installed peer, interleaved, after checking that their results agree."""
    for option, path in (("--json", json_path), ("--chart", chart)):
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"the folder {path.parent} does not exist", param_hint=option)
    configure_libraries(threads, avx2)
    import phikernels as phi
    from tools.benchmark import machine, races, report, tables
    from tools.benchmark.inputs import Inputs

    on_cpu = tables.models() if models else tables.variants() if variants else tables.main(paddle_sparse)
    table = tables.gpu() if place == "gpu" else on_cpu
    rows = [row for row in table if fnmatch.fnmatch(row.title.lower(), only.lower())]
    if not rows:
        raise click.BadParameter(f"no workload's title matches {only!r}", param_hint="--only")
    try:
        phi.tensor([0.0], place=place)
    except phi.BackendUnavailableError as error:
        raise click.ClickException(str(error)) from None

    inputs, limits = Inputs(data, place, scale), machine.measure_limits(place, scale, rounds)
    click.echo(f"{'Real' if data else 'Generated'} inputs on the {place}, with {threads} host threads.")
    click.echo(
        f"Limits: sgemm {limits.flops_per_second / 1e9:.0f} GFLOP/s, read {limits.bytes_per_second / 1e9:.1f} GB/s."
    )
    click.echo(f"\n{report.HEADER}")
    results, missing = [], dict[str, str]()
    for row in rows:
        try:
            race = row.make(inputs)
        except phi.InvalidArgumentError as error:
            raise click.UsageError(str(error)) from None
        entrants, absent = races.line_up(race)
        missing |= absent
        for result in races.run_race(race, entrants, place, limits, rounds):
            results.append(result)
            click.echo(report.line(result))
    click.echo(f"\nMissing: {'; '.join(f'{name} ({why})' for name, why in missing.items()) or 'none'}.")
    try:
        if json_path:
            report.save_json(results, json_path)
        if chart:
            report.draw(results, chart)
    except OSError as error:
        raise click.ClickException(f"cannot save the results: {error}") from None
    sys.exit(any(result.disagreeing for result in results))


if __name__ == "__main__":
    main()
