"""Deciding what kind of answer a reply gives, and reading it."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from routing_core.answers import choices, numbers, structured
from routing_core.answers.answer import DECLINED, Answer
from routing_core.answers.cues import after_corrections, final_statement, without_echo, without_reasoning
from routing_core.answers.maths import read_maths
from routing_core.answers.prose import read_prose
from routing_core.answers.quantities import without_latex
from routing_core.answers.question import Question
from routing_core.answers.refusals import disclaims, finds_no_answer
from routing_core.answers.words import NEGATIONS, sentences, tidy, topic, words
from routing_core.repetition import ends_in_loop
from routing_core.sample import Sample


def read(sample: Sample, question: Question, kind: str | Callable[[str], Any] = "auto") -> Answer | None:
    """The sample's answer, DECLINED, or None if it gives none."""
    if sample.finish_reason != "stop":
        return DECLINED if sample.finish_reason == "refusal" else None
    whole = without_echo(sample.text, question.prompt)
    # A ReAct agent also runs a call that is written in a reasoning block.
    if calls := sample.tool_calls or structured.written_tool_calls(whole):
        return structured.read_tool_calls(calls)
    reply = without_reasoning(whole)
    if not reply.strip(" \n\t.…\u200b\ufeff"):
        return None
    prose = "" if question.asks_for_code else structured.around_code(reply)
    expects_json = kind == "json" or (question.mentions_json and structured.sets_json_apart(reply))
    if kind in ("auto", "json") and (found := structured.read_json(reply, expected=expects_json)):
        short_answer = question.wants in ("number", "choice", "yes_no") and reply[0] not in "{[`"
        if expects_json or not (short_answer or prose):
            return found
    text = tidy(reply)
    if disclaims(text.partition("```")[0]):
        return DECLINED
    if ends_in_loop(text[-8000:].split()):
        return None
    if callable(kind):
        value = None if finds_no_answer(text) else kind(reply)
        return None if value is None else Answer("custom", structured.canonical(value), str(value))
    if kind == "code":
        return structured.read_code(reply, expected=True)
    if kind in ("text", "json"):
        return DECLINED if finds_no_answer(text) else read_prose(text) if kind == "text" else None
    if kind != "auto":
        question = dataclasses.replace(question, wants=kind)
    elif question.wants in ("fact", "text") and (
        code := structured.read_code(reply, expected=False, prose=prose)
    ):
        return code
    found = _short_answer(text, question)
    # Paths that dodge a closed question in the same words have not agreed on an answer to it.
    closed = question.wants == "choice" or (
        question.wants == "number" and (question.counted or len(text) < 3 or _only_restates(text, question))
    )
    if found or closed or kind not in ("auto", "span"):
        return found
    return structured.read_code(reply, expected=False, prose=prose) or _phrase(text, question)


def _only_restates(text: str, question: Question) -> bool:
    said = topic(text)
    return not re.search(r"\w", text) or (
        bool(said) and said <= question.topic and not NEGATIONS & set(words(text))
    )


def _short_answer(text: str, question: Question) -> Answer | None:
    wants = question.wants
    standing = after_corrections(text) if wants in ("choice", "number", "math", "yes_no") else text
    statement = final_statement(standing)
    stated = statement.text if statement else standing
    if wants == "choice" and statement and (found := choices.read_choice(stated, question, stated=True)):
        return found
    if (
        wants == "yes_no"
        and (found := choices.read_yes_no(stated, with_rest=question.may_be_request))
        and not disclaims(stated)
    ):
        return found
    parts = sentences(stated[:4000])
    span = parts[0] if parts else ""
    # Working may note what a problem leaves out, and still reach a number.
    worked = statement and wants == "number"
    if disclaims(stated) or finds_no_answer(span) or (not worked and finds_no_answer(text)):
        return DECLINED
    if wants == "choice":
        return None if statement else choices.read_choice(standing, question, stated=False)
    # In open prose, a figure or a yes is the whole answer only when nothing follows it.
    alone = len(parts) == 1 or (
        statement and wants != "text" and len(after_corrections(stated)) == len(stated)
    )
    if (
        statement
        and wants == "number"
        and not re.search(r"\d", span)
        and not numbers.bare_number(span, question)
    ):
        return numbers.concluding_number(standing, question)
    if alone and wants != "span":
        found = numbers.bare_number(span, question)
        # "5 * 8 = 40" is working that ends in the number asked for, and no equation to compare.
        if not found and wants == "number" and re.fullmatch(r"[^a-zA-Z=]+=[^a-zA-Z=]+", span):
            found = numbers.stated_number(span, question)
        found = found or read_maths(span, expected=wants == "math")
        if found or (statement and wants in ("number", "math")):
            return found or numbers.stated_number(span, question)
        if wants in ("number", "math"):
            return numbers.concluding_number(span, question)
        if (len(span) < 8 or not question.focus) and (found := choices.read_yes_no(span)):
            return found
        if found := choices.lone_letter(span):
            return found
    if statement and not question.focus and len(parts) > 1 and len(after_corrections(stated)) == len(stated):
        return numbers.bare_number(span, question) or choices.lone_letter(span)
    return numbers.concluding_number(standing, question) if wants in ("number", "math") else None


def _phrase(text: str, question: Question) -> Answer | None:
    statement = final_statement(text)
    if statement and (statement.labelled or (question.wants != "text" and not statement.text[0].islower())):
        text = without_latex(statement.text)
    return read_prose(text, exact=question.wants == "span")
