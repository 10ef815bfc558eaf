"""One question of an evaluation, checked before any model loads."""

import ast
import contextlib
import hashlib
import json
import re
import string
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from routing_core.errors import EvaluationError

LETTERS = string.ascii_uppercase
_LABELLED = re.compile(r"\(?([A-Za-z])[.):]\s+(.*)", re.DOTALL)
_LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
_COMMA_DECIMAL = re.compile(r"-?\d+,(?:\d{1,2}|\d{4,})|-?\d{1,3}(?:\.\d{3})+,\d+")


class Row(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    id: str
    question: str
    answers: tuple[str, ...]
    """Each accepted answer: a letter where there are choices, and none if the context does not hold one."""
    choices: tuple[str, ...] = ()
    context: str = ""
    history: tuple[dict[str, str], ...] = ()
    """The turns before the question."""
    rubric: str = ""
    """A yes-or-no question about a reply, for a judge. `answers` holds the verdict that passes."""
    samples: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16]

    def prompt(self, instruction: str = "") -> str:
        options = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, self.choices, strict=False)]
        asked = "\n".join([f"Question: {self.question}" if self.context else self.question, *options])
        return "\n\n".join(part for part in (self.context, asked, instruction) if part)

    def messages(self, instruction: str = "") -> list[dict[str, str]]:
        return [*self.history, {"role": "user", "content": self.prompt(instruction)}]


def to_row(record: Mapping[str, Any], number: int) -> Row:
    """`record` has lower-case keys. Its values are typed, or are a spreadsheet's text."""
    question = _text(record.get("question"), "question")
    if not question:
        others = "" if "question" in record else f"; its fields are {', '.join(record)}"
        raise EvaluationError(f"it has no question{others}")
    context = record.get("context")
    context = (
        "\n\n".join(_texts(context, "context")) if isinstance(context, list) else _text(context, "context")
    )
    choices = _choices(record)
    answers = [
        _text(record.get("answer"), "answer"),
        *_texts(_listed(record.get("answers"), "answers"), "answers"),
    ]
    answers = list(dict.fromkeys(filter(None, answers)))
    if not answers and not (context and ("answer" in record or "answers" in record)):
        raise EvaluationError(
            "it has no answer. Only a row with a context may leave it empty, as unanswerable"
        )
    for answer in answers:
        if not choices and not context and _COMMA_DECIMAL.fullmatch(answer):
            raise EvaluationError(f"the answer {answer!r} may be one number or two; use a decimal point")
        # A published benchmark always means the letter, and never comes in a cell.
        in_cell = isinstance(record.get("choices"), str) and answer in choices
        if in_cell and answer in LETTERS[: len(choices)] and LETTERS[choices.index(answer)] != answer:
            raise EvaluationError(
                f"the answer {answer!r} is one choice's letter and another's text; write it as in 'A. text'"
            )
    samples = _listed(record.get("samples"), "samples")
    if not all(isinstance(sample, str) for sample in samples):
        raise EvaluationError("its samples must all be text")
    return Row(
        id=_text(record.get("id"), "id") or str(number),
        question=question,
        answers=tuple(_letter(answer, choices) if choices else answer for answer in answers),
        choices=choices,
        context=context,
        history=record.get("history") or (),
        rubric=record.get("rubric") or "",
        samples=tuple(samples),
    )


def _text(value: Any, name: str) -> str:
    if isinstance(value, list | dict):
        raise EvaluationError(f"its {name} must be text or a number, not a {type(value).__name__}")
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None or value != value else str(value).strip()


def _texts(values: list[Any], name: str) -> list[str]:
    return [_text(value, name) for value in values]


def _listed(value: Any, name: str) -> list[Any]:
    """A list, or a cell that holds one: as JSON, as pandas writes it, or a line or a `|` apart."""
    if not isinstance(value, str):
        if not isinstance(value, list | None):
            raise EvaluationError(f"its {name} must be a list")
        return value or []
    value = value.strip()
    if value.startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                return list(parse(value))
    if value and (name == "samples" or value.startswith("[")):
        raise EvaluationError(f'its {name} must be a JSON list, such as ["one", "two"]')
    return [item for item in value.split("\n" if "\n" in value else "|") if item.strip()]


def _choices(record: Mapping[str, Any]) -> tuple[str, ...]:
    given = record.get("choices") or record.get("options")
    if isinstance(given, dict):
        given = [f"{letter}. {choice}" for letter, choice in sorted(given.items())]
    elif not given and "a" in record and "b" in record:
        given = []
        while len(given) < len(LETTERS) and record.get(letter := LETTERS[len(given)].lower()) not in (
            None,
            "",
        ):
            given.append(record[letter])
    choices = _texts(_listed(given, "choices"), "choices")
    if len(choices) == 1 or len(choices) > len(LETTERS):
        raise EvaluationError(
            f"it has {len(choices)} choices; give 2 to 26, as a JSON list or with | between"
        )
    labels = [_LABELLED.fullmatch(choice) for choice in choices]
    if all(label and label[1].upper() == letter for label, letter in zip(labels, LETTERS, strict=False)):
        return tuple(label[2] for label in labels if label)
    return tuple(choices)


def _letter(answer: str, choices: tuple[str, ...]) -> str:
    letters = dict(zip(LETTERS, (choice.casefold() for choice in choices), strict=False))
    named = _LETTER.fullmatch(answer)
    if (
        named
        and (letter := named[1].upper()) in letters
        and (named[2] or "").casefold() in ("", letters[letter])
    ):
        return letter
    matching = [letter for letter, choice in letters.items() if choice == answer.casefold()]
    if len(matching) == 1:
        return matching[0]
    why = " A position could count from 0 or from 1." if answer.isdigit() else ""
    raise EvaluationError(
        f"the answer {answer!r} does not name one choice.{why} Give its letter, from A to {max(letters)}"
    )
