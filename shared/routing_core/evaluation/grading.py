"""Whether a path gave the accepted answer."""

import dataclasses
import re
import string
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from pydantic import BaseModel

from routing_core.answers.choices import read_yes_no
from routing_core.answers.maths import read_maths, same_value
from routing_core.answers.numbers import bare_number, concluding_number, same_numbers
from routing_core.answers.quantities import quantities
from routing_core.answers.question import analyse
from routing_core.answers.reading import read
from routing_core.answers.structured import read_json
from routing_core.answers.words import NEGATIONS, tidy
from routing_core.evaluation.rows import Row
from routing_core.sample import Sample
from routing_core.verdict import Path

_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Grade(BaseModel):
    right: bool
    exact: bool | None = None
    """With `f1`, SQuAD's measures. Only spans have them."""
    f1: float | None = None


def grade(row: Row, path: Path) -> Grade:
    if row.choices:
        return Grade(right=path.answer in row.answers)
    if not row.answers:
        declined = path.finish_reason == "refusal"
        return Grade(right=declined, exact=declined, f1=declined)
    said = path.answer or ""
    closed = [_same_closed(row, accepted, path) for accepted in row.answers]
    if not row.context and None not in closed:
        return Grade(right=any(closed))
    tokens, spans = _tokens(said), [_tokens(accepted) for accepted in row.answers]
    # SQuAD's normalisation drops signs and decimal points.
    right = any(
        _holds(tokens, span) and _figures(accepted) <= _figures(said) if same is None else same
        for accepted, span, same in zip(row.answers, spans, closed, strict=True)
    )
    exact = bool(said) and (tokens in spans or any(closed))
    return Grade(right=right, exact=exact, f1=1.0 if exact else max(_f1(tokens, s) for s in spans))


def _same_closed(row: Row, accepted: str, path: Path) -> bool | None:
    """For an answer that is a yes or no, a number, an expression or JSON. None if it is a span."""
    said = path.answer or ""
    if accepted.lower() in ("yes", "no", "true", "false"):
        ours, theirs = read_yes_no(said), read_yes_no(accepted)
        return bool(ours and theirs and ours.shown == theirs.shown)
    if value := read_json(accepted, expected=False):
        return value == read_json(said, expected=True)
    blank = analyse(None)
    if number := bare_number(tidy(accepted), blank):
        given = bare_number(said, blank)
        # Beside a passage, a figure is a span like any other, which a sentence need only hold.
        if given is None and row.context:
            return None
        question = dataclasses.replace(analyse(row.question), wants="number")
        given = given or concluding_number(said, question)
        if given is None:
            return False
        # A path's answer is shown without its unit.
        whole = read(Sample(path.text), question, "number")
        has_unit = whole and whole.kind == "number" and whole.shown == given.shown
        return same_numbers(number, whole if whole and has_unit else given, question)
    if not row.context and (expression := read_maths(accepted, expected=False)):
        return bool(said) and same_value(expression.shown, said)
    return None


def _tokens(text: str) -> list[str]:
    """SQuAD's normalisation."""
    return (
        re.sub(r"\b(?:a|an|the)\b", " ", tidy(text).lower().translate(_PUNCTUATION)).split() or text.split()
    )


def _figures(text: str) -> set[Fraction | str]:
    return {quantity.value for quantity in quantities(tidy(text))}


def _holds(tokens: Sequence[str], span: Sequence[str]) -> bool:
    """Chat models answer in sentences, which an exact match would nearly all fail."""
    return any(
        tokens[start : start + len(span)] == span and not NEGATIONS & set(tokens[max(start - 2, 0) : start])
        for start in range(len(tokens))
    )


def _f1(tokens: Sequence[str], span: Sequence[str]) -> float:
    return 2 * (Counter(tokens) & Counter(span)).total() / (len(tokens) + len(span))


def judging_prompt(row: Row, reply: str) -> list[dict[str, str]]:
    text = f"Here is a reply from an assistant.\n\n<reply>\n{reply}\n</reply>\n\n{row.rubric}\nSay yes or no."
    return [{"role": "user", "content": text}]
