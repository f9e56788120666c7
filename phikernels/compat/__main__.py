"""`python -m phikernels.compat`: run an unedited program with the stand-ins in place of their libraries."""

import sys
from pathlib import Path

import click

from phikernels.compat import FOLDER, STAND_INS, chosen, install
from phikernels.core.programs import Program
from phikernels.errors import InvalidArgumentError


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is the name of a module, as for `python -m`.")
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help=f"Use only these of {','.join(STAND_INS)}.",
)
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def parse(is_module: bool, only: tuple[str, ...], program: str, args: tuple[str, ...]) -> tuple[Program, list[str]]:
    """Run the Python script PROGRAM with the stand-ins in place of their libraries, in its children too."""
    parsed = Program(program, args, is_module)
    try:
        parsed.enter()
    except InvalidArgumentError as error:
        raise click.BadParameter(str(error), param_hint="PROGRAM") from None
    names = [name.strip() for each in only for name in each.split(",")]
    try:
        chosen(names)
    except InvalidArgumentError as error:
        raise click.BadParameter(str(error), param_hint="--only") from None
    return parsed, names


def main() -> None:
    # The program runs outside click, which would turn its KeyboardInterrupt or EOFError into "Aborted!".
    try:
        parsed = parse.main(prog_name="python -m phikernels.compat", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    if isinstance(parsed, int):
        sys.exit(parsed)
    program, names = parsed
    folder = sys.path[0]
    install(*names)
    # Programs read their folder as `sys.path[0]`, so it stays first unless it has its own copy of a library.
    libraries = [each.stem for name in chosen(names) for each in (FOLDER / name).iterdir()]
    if not sys.flags.safe_path and not any(Path(folder, each, "__init__.py").exists() for each in libraries):
        sys.path.remove(folder)
        sys.path.insert(0, folder)
    program.run()


if __name__ == "__main__":
    main()
