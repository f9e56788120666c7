"""`phikernels demo`."""

from pathlib import Path

import click

import phikernels as phi
from phikernels.cli.demo import report
from phikernels.cli.demo.cloud import centred
from phikernels.cli.demo.network import ObstacleNetwork
from phikernels.cli.demo.recorder import Record, Recorder
from phikernels.cli.output import say
from phikernels.datasets import read_points, street_scene
from phikernels.registry.places import as_place


@click.command()
@click.argument("path", metavar="[POINTS]", required=False, type=click.Path(readable=False, path_type=Path))
@click.option("--place", default="cpu", metavar="PLACE", help="Where to run: cpu (the default), gpu, gpu:1.")
@click.option("--steps", default=12, type=click.IntRange(min=2), metavar="N", help="Training steps; 12 by default.")
@click.option("--columns", type=click.IntRange(min=3), metavar="N", help="The number of values for each point.")
@click.option("--dtype", metavar="DTYPE", help="The type of a raw file's values: float32 (the default), float64, >f4.")
def command(path: Path | None, place: str, steps: int, columns: int | None, dtype: str | None) -> None:
    """Train a small sparse network on a LiDAR scan.

    POINTS is a KITTI .bin, a nuScenes .pcd.bin, another raw file, a NumPy .npy or .npz file, or, with the extra
    "scans", a .ply, .pcd, .las or .laz file. Each point starts with x, y, z in metres. Without it, a street is
    generated. Prints each op with the backend that served it, its time and its difference from reference, and exits
    with status 1 if any disagrees.
    """
    if path is None and (columns or dtype):
        raise click.UsageError("--columns and --dtype describe a POINTS file, and none was given")
    source = str(path or "Generated street scene")
    cloud = centred(read_points(path, columns=columns, dtype=dtype) if path else street_scene()[0], source)
    network = ObstacleNetwork(cloud.xyz, as_place(place))
    report.print_input(source, cloud)

    # The first step compiles, so it is the one that is compared and the others are timed.
    passes = [Recorder(compare=step == 0) for step in range(steps)]
    try:
        predictions = [network.train(recorder) for recorder in passes]
    except phi.VerificationError as error:
        raise click.ClickException(str(error)) from None

    compared, *warm = (recorder.records for recorder in passes)
    report.print_map(predictions[-1])
    report.print_ops(compared, warm)
    report.print_learning(predictions[0], predictions[-1], steps)
    _conclude(compared)


def _conclude(records: list[Record]) -> None:
    if wrong := [f"{each.key} disagrees with reference: {each.disagreement}" for each in records if each.disagreement]:
        raise click.ClickException("\n".join(wrong))
    if any(record.error is not None for record in records):
        say(("Every kernel agrees with reference.", "bold green"))
    else:
        say("The reference backend served every op. `phikernels backends` shows what else can run here.")
