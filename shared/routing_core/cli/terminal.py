"""Showing text that a model or a file wrote."""

from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    # Markup is off because such text can hold brackets.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Without the control characters that would drive the terminal."""
    return "".join(character for character in text if character >= " " or character in "\n\t")
