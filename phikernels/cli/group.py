"""Finds a subcommand, and turns what goes wrong in it into a message and an exit status."""

import importlib
import io
import signal
import sys
import warnings
from typing import Any

import click

import phikernels as phi
from phikernels.cli.output import printable
from phikernels.dispatcher import settings
from phikernels.errors import suggest

# In the order of the help page. A module is imported only when its command is needed, so that `list` stays quick.
COMMANDS: tuple[str, ...] = ("list", "show", "explain", "backends", "demo", "check", "bench", "run", "record", "tune")
COMMANDS += ("compile", "new-backend")
INTERRUPTED = 128 + signal.SIGINT


class Mistake(click.ClickException):
    """A usage error that is shown without the usage summary."""

    exit_code = 2


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise Mistake(f"unknown command {cmd_name!r}; {suggest(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"phikernels.cli.{cmd_name.replace('-', '_')}").command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except click.UsageError as error:
            raise Mistake(printable(error.format_message())) from None
        except phi.PhiError as error:
            raise Mistake(printable(str(error))) from None
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


def _show_warning(message: Warning | str, *origin: Any, **more: Any) -> None:
    click.echo(printable(f"Warning: {message}"), err=True)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(phi.__version__, prog_name="phikernels", message="%(prog)s %(version)s")
def main() -> None:
    """Inspect, try and test the kernels that phikernels dispatches to."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Paths and plugins' messages may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A bad PHIKERNELS_ variable is reported before any work, whichever command would have read it.
    settings.current()
