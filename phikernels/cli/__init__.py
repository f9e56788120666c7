"""The `phikernels` command. Each subcommand is the `command` of the module with its name.

It may import any other part of the framework, and none imports it.
"""

from phikernels.cli.group import main

__all__ = ["main"]
