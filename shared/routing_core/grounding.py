"""Whether sources entail an answer, sentence by sentence."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from routing_core.answers.cues import without_reasoning
from routing_core.answers.prose import read_prose
from routing_core.answers.question import Question, analyse
from routing_core.answers.words import NEGATIONS, sentences, tidy, topic, words
from routing_core.entailment import EXCERPT_CHARACTERS, Judge, details, excerpt
from routing_core.verdict import Evidence, Verdict

_COURTESY = re.compile(
    r"(?:(?:I )?hope (?:this|that) helps|(?:please )?let me know if [a-z ]{0,60}|sure|certainly|of course|"
    r"here (?:is|are) (?:the|a|some) [a-z]{1,20}|answer)[.!:]?",
    re.I,
)
_CITATION = re.compile(r" ?\[\d{1,3}(?:, ?\d{1,3}){0,9}\]")
_PASSAGES_READ = 3
_CERTAIN = 0.9


def check_support(verdict: Verdict, sources: Sequence[str], question: str | None, judge: Judge) -> Verdict:
    asked = analyse(question)
    passages = [_pieces(tidy(source)) for source in sources]
    evidence = tuple(
        _best_evidence(sentence, claims, passages, asked, judge)
        for sentence, claims in _claims(verdict, asked)
    )
    support = min((item.support for item in evidence), default=0.0)
    return verdict.model_copy(update={"support": support, "evidence": evidence})


def _claims(verdict: Verdict, question: Question) -> Iterator[tuple[str, list[str]]]:
    """Each sentence of the answer, with the claims that it makes. A sentence that dodges makes none."""
    values = [call["arguments"] for call in verdict.tool_calls]
    if verdict.fields and not values and verdict.answer and verdict.answer.startswith("{"):
        values = [json.loads(verdict.answer)]
    if values:
        yield from ((claim, [claim]) for claim in _field_claims("", values))
        return
    prose = read_prose(_CITATION.sub("", tidy(without_reasoning(verdict.text))).removeprefix("Answer:"))
    said = [part for part in sentences(prose.shown if prose else "") if not _COURTESY.fullmatch(part)]
    for index, sentence in enumerate(dict.fromkeys(said)):
        is_lead = index == 0 and question.focus
        yield sentence, _lead_claims(sentence, len(said) == 1, question) if is_lead else [sentence]


def _lead_claims(sentence: str, alone: bool, question: Question) -> list[str]:
    """A first sentence also claims to answer the question, and a true sentence may answer another."""
    as_answer = f"{question.focus} {sentence}"
    if 2 * len(topic(sentence) & question.topic) <= len(question.topic):
        return [as_answer]
    if question.wants not in ("fact", "number"):
        return [sentence]
    adds_nothing = alone and question.asks_open_fact and topic(sentence) <= question.topic
    drops_negation = NEGATIONS & set(words(question.focus)) and not NEGATIONS & set(words(sentence))
    return [] if adds_nothing or drops_negation else [sentence, as_answer]


def _field_claims(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _field_claims(str(key).replace("_", " "), item)
    elif isinstance(value, list):
        for item in value:
            yield from _field_claims(name, item)
    elif value is not None and value != "":
        yield str(value) if len(words(str(value))) > 6 else f"The {name or 'answer'} is {value}."


def _pieces(source: str) -> list[str]:
    """Sentences, with any that overruns the model's window split at spaces."""
    size = EXCERPT_CHARACTERS // 2
    return [
        piece
        for sentence in sentences(source)
        for piece in re.findall(rf".{{1,{size}}}(?: |$)|.{{{size}}}", sentence)
    ]


def _best_evidence(
    sentence: str, claims: list[str], passages: list[list[str]], question: Question, judge: Judge
) -> Evidence:
    best = Evidence(sentence=sentence, support=0.0, source=None, passage=None)
    if not claims:
        return best
    claim = claims[-1]
    about = topic(claim)
    premises = [(index, excerpt(parts, claim)) for index, parts in enumerate(passages) if parts]
    premises.sort(key=lambda premise: -len(topic(premise[1]) & about))
    premises = premises[:_PASSAGES_READ]
    if len(premises) > 1:
        # A claim can rest on two passages at once.
        joined = excerpt([part for index, _ in premises for part in passages[index]], claim)
        premises.append((premises[0][0], joined))
    needed = details(sentence) - details(question.focus)
    for index, premise in premises:
        support = float(needed <= details(premise))
        for each in claims:
            if support > best.support:
                support = min(support, judge(premise, each)[0])
        if support > best.support:
            best = Evidence(sentence=sentence, support=support, source=index, passage=premise)
            if support >= _CERTAIN:
                break
    return best
