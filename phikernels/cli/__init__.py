"""The `phikernels` command. Each subcommand is the `command` of the module with its name."""

from phikernels.cli.group import main

__all__ = ["main"]
