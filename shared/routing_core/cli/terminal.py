"""Showing text that a model or a file wrote."""

import sys

from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    # Markup is off because such text can hold brackets.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Without the control characters that would drive the terminal, or any that it cannot encode."""
    text = text.encode(sys.stdout.encoding or "utf-8", "replace").decode(sys.stdout.encoding or "utf-8")
    return "".join(character for character in text if character >= " " or character in "\n\t")
