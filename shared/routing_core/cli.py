"""The `routing` command."""

import argparse
import os
import sys
import types
import typing
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from rich.console import Console
from rich.table import Table
from rich.text import Text

from routing_core.conversation import Request
from routing_core.noisy_coconut import run
from routing_core.options import DEFAULT_ABSTAIN_MESSAGE, LocalOptions
from routing_core.verdict import Verdict

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(_parser().parse_args(arguments))
    question, as_json = given.pop("question"), given.pop("json")
    errors = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not errors.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        options = LocalOptions(**given)
        verdict = _ask(options, Request.of(sys.stdin.read() if question == "-" else question), errors)
    except ValueError as error:
        errors.print(f"routing: error: {_describe(error)}", soft_wrap=True)
        return 2
    except KeyboardInterrupt:
        return 130
    if as_json:
        print(verdict.model_dump_json())
    else:
        _show(verdict)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="routing", description="Steadier answers, with a confidence.")
    ask = parser.add_subparsers(required=True, metavar="COMMAND").add_parser("ask", help="ask a local model")
    ask.add_argument("question", help="the question, or - to read it from standard input")
    ask.add_argument("--json", action="store_true", help="print only the verdict, as JSON")
    for name, field in reversed(LocalOptions.model_fields.items()):
        if name == "min_support":
            continue
        default = DEFAULT_MODEL if name == "model" else field.default
        shown = f" (default: {default})" if default not in (None, False) else ""
        ask.add_argument(
            f"--{name.replace('_', '-')}",
            default=default if name == "model" else argparse.SUPPRESS,
            help=f"{field.description}{shown}".replace("%", "%%"),
            **_argument_for(field.annotation),
        )
    return parser


def _argument_for(annotation: Any) -> dict[str, Any]:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        return _argument_for(inner[0])
    if origin is typing.Literal:
        return {"choices": inner}
    if annotation is bool or origin is list:
        return {"action": "store_true" if annotation is bool else "append"}
    return {"type": annotation, "metavar": "N"} if annotation in (int, float) else {"metavar": "NAME"}


def _describe(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    option = f"--{str(problem['loc'][0]).replace('_', '-')}: " if problem["loc"] else ""
    return option + problem["msg"].removeprefix("Value error, ")


def _ask(options: LocalOptions, request: Request, console: Console) -> Verdict:
    with console.status(Text(f"Loading {options.model_name}")) as status:
        return run(
            options,
            request,
            lambda finished, tokens: status.update(f"{finished} of {options.k} paths done, {tokens} tokens"),
        ).verdict


def _show(verdict: Verdict) -> None:
    # Markup is off because a model's text can hold brackets.
    console = Console(markup=False, highlight=False, emoji=False)
    if verdict.abstained:
        console.print(f"{DEFAULT_ABSTAIN_MESSAGE} (Abstained: {verdict.explain()})", style="yellow")
    else:
        console.print(_printable(verdict.text.strip()), soft_wrap=True)
        if verdict.answer and len(verdict.answer) < 60 and verdict.answer != verdict.text.strip():
            console.print(f"\nAnswer: {_printable(verdict.answer)}", style="bold", end="")
    level = verdict.level.replace("_", " ")
    console.print(
        f"\nConfidence: {verdict.confidence:.0%} ({verdict.votes} of {verdict.k} paths agree, {level})"
    )
    table = Table("Path", "Answer", box=None, pad_edge=False)
    for index, path in enumerate(verdict.paths):
        why = "unreadable" if path.finish_reason == "stop" else path.finish_reason
        answer = " ".join(_printable(path.answer or f"(no vote: {why})").split())
        chosen = "*" if index == verdict.selected and not verdict.abstained else ""
        table.add_row(f"{index + 1}{chosen}", answer if len(answer) <= 200 else f"{answer[:200]}…")
    console.print(table)


def _printable(text: str) -> str:
    """Without the control characters that would drive the terminal."""
    return "".join(character for character in text if character >= " " or character in "\n\t")
