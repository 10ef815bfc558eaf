"""`routing ask`"""

import sys
from typing import Any

from rich.table import Table
from rich.text import Text

from routing_core.cli.arguments import DEFAULT_MODEL, add_options, with_default_model
from routing_core.cli.terminal import console, printable
from routing_core.conversation import Request
from routing_core.noisy_coconut import run
from routing_core.options import DEFAULT_ABSTAIN_MESSAGE, LocalOptions
from routing_core.verdict import Verdict


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "ask", help="ask a local model", description=f"The default is {DEFAULT_MODEL}."
    )
    parser.add_argument("question", help="the question, or - to read it from standard input")
    parser.add_argument("--json", action="store_true", help="print only the verdict, as JSON")
    add_options(parser, LocalOptions, "the model and its paths")
    parser.set_defaults(command=ask)


def ask(question: str, json: bool, **given: Any) -> None:
    options = LocalOptions(**with_default_model(given))
    request = Request.of(sys.stdin.read() if question == "-" else question)
    with console(stderr=True).status(Text(f"Loading {options.model_name}")) as status:
        verdict = run(
            options,
            request,
            lambda finished, tokens: status.update(f"{finished} of {options.k} paths done, {tokens} tokens"),
        ).verdict
    if json:
        print(verdict.model_dump_json(ensure_ascii=True))
    else:
        _show(verdict)


def _show(verdict: Verdict) -> None:
    out = console()
    if verdict.abstained:
        out.print(f"{DEFAULT_ABSTAIN_MESSAGE} (Abstained: {verdict.explain()})", style="yellow")
    else:
        out.print(printable(verdict.text.strip()), soft_wrap=True)
        if verdict.answer and len(verdict.answer) < 60 and verdict.answer != verdict.text.strip():
            out.print(f"\nAnswer: {printable(verdict.answer)}", style="bold", end="")
    level = verdict.level.replace("_", " ")
    out.print(f"\nConfidence: {verdict.confidence:.0%} ({verdict.votes} of {verdict.k} paths agree, {level})")
    table = Table("Path", "Answer", box=None, pad_edge=False)
    for index, path in enumerate(verdict.paths):
        why = "unreadable" if path.finish_reason == "stop" else path.finish_reason
        answer = " ".join(printable(path.answer or f"(no vote: {why})").split())
        chosen = "*" if index == verdict.selected and not verdict.abstained else ""
        table.add_row(f"{index + 1}{chosen}", answer if len(answer) <= 200 else f"{answer[:200]}…")
    out.print(table)
