"""The `routing` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from pydantic import ValidationError

from routing_core.cli import ask, evaluate, serve
from routing_core.cli.terminal import console, printable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="routing", description="Steadier answers, with a confidence.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (ask, evaluate, serve):
        module.add_to(commands)
    given = vars(parser.parse_args(arguments))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return int(given.pop("command")(**given) or 0)
    except (ValueError, OSError, ImportError) as error:
        console(stderr=True).print(printable(f"routing: error: {_describe(error)}"), soft_wrap=True)
        return 2
    except KeyboardInterrupt:
        return 130


def _describe(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    option = f"--{str(problem['loc'][0]).replace('_', '-')}: " if problem["loc"] else ""
    return option + problem["msg"].removeprefix("Value error, ")
