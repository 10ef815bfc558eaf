"""Whether two replies in free text give the same answer."""

import functools
import re
from dataclasses import dataclass

from routing_core.answers.answer import Answer
from routing_core.answers.question import Question
from routing_core.answers.words import COMMON, GLUE, NEGATIONS, sentences, stem, topic, unmarked, words
from routing_core.entailment import Judge, details, excerpt

_ARTICLES = ("a", "an", "the")
_COPULAS = ("is", "are", "was", "were", "it's")
_PREAMBLE = re.compile(
    r"\A(?:(?:sure|certainly|of course|great question)[,!.]\s+)?"
    r"(?:(?:according to|based on) the (?:\w{1,12} )?(?:context|passage|text|information|documents?)"
    r"(?: provided| given)?, )?",
    re.I,
)
_CONTRAST = re.compile(r",? \(?(?:not|rather than) [A-Z][\w ]{0,30}\)?\.?$")
_SHORT = 3
# Past this many differing sentences, checking takes too long, and replies that are not checked do not agree.
_MOST_CHECKS = 48
_ENTAILED = 0.7
_CONTRADICTED = 0.5


def read_prose(text: str, *, exact: bool = False) -> Answer | None:
    text = _PREAMBLE.sub("", unmarked(text)).strip()
    said = words(text)
    key = " ".join(said[1:] if len(said) > 1 and said[0] in _ARTICLES else said)
    return Answer("span" if exact else "text", key or text, text) if text else None


@dataclass(frozen=True)
class _Core:
    """What a sentence adds to the question: "Canberra", in "The capital is Canberra"."""

    words: tuple[str, ...]
    frame: str
    """Where it stands: `alone`, `copula`, `first`, `last` or `inside`."""
    echoed: frozenset[str]


@functools.lru_cache(maxsize=256)
def _core(sentence: str, asked: frozenset[str]) -> _Core:
    said = words(_CONTRAST.sub("", sentence) if "," in sentence or "(" in sentence else sentence)
    new = [i for i, word in enumerate(said) if word in NEGATIONS or not (word in GLUE or stem(word) in asked)]
    if not new:
        return _Core((), "inside", frozenset())
    before, after = (
        [w for w in part if w not in _ARTICLES] for part in (said[: new[0]], said[new[-1] + 1 :])
    )
    echoed = frozenset(stem(word) for word in before + after if word not in GLUE)
    if not echoed:
        frame = "alone"
    elif (before and before[-1] in _COPULAS and not after) or (after and after[0] in _COPULAS and not before):
        frame = "copula"
    else:
        frame = "inside" if before and after else "last" if before else "first"
    return _Core(tuple(word for word in said[new[0] : new[-1] + 1] if word not in _ARTICLES), frame, echoed)


def same_meaning(first: str, second: str, question: Question, judge: Judge) -> bool:
    ours, theirs = sentences(first), sentences(second)
    if not ours or not theirs:
        return False
    asks_fact = question.asks_open_fact
    a, b = (_core(parts[0], question.topic if asks_fact else frozenset()) for parts in (ours, theirs))
    fits = a.frame == "alone" or b.frame == "alone" or a.frame == b.frame != "inside"
    same_core = (
        bool(a.words) and a.words == b.words and fits and (a.echoed <= b.echoed or b.echoed <= a.echoed)
    )
    if len(ours) == len(theirs) == 1:
        if same_core and asks_fact:
            return True
        if _plainly_differ(first, second, a, b):
            return False
    if asks_fact and _answers_at_once(ours[0], question) and _answers_at_once(theirs[0], question):
        # The first sentence is the answer. The rest is background, which need only not take it back.
        same_lead = same_core or _entail_each_other(ours[:1], theirs[:1], question, judge)
        return same_lead and not _conflict(ours, theirs, judge)
    return _entail_each_other(ours, theirs, question, judge)


def at_odds(first: str, second: str, judge: Judge) -> bool:
    """For remarks that need not say the same, but cannot both hold."""
    ours, theirs = details(first), details(second)
    return bool(ours - theirs and theirs - ours) or judge(first, second)[1] >= _CONTRADICTED


def _plainly_differ(first: str, second: str, a: _Core, b: _Core) -> bool:
    ours, theirs = words(first), words(second)
    if max(len(ours), len(theirs)) <= _SHORT:
        return True
    names = all(
        0 < len(core.words) <= _SHORT and not any(word in text for word in core.words)
        for core, text in ((a, first), (b, second))
    )
    if names and not set(a.words) & set(b.words):
        return True
    changed = set(ours) ^ set(theirs)
    return len(changed & NEGATIONS) == 1 and changed <= NEGATIONS | GLUE


def _answers_at_once(lead: str, question: Question) -> bool:
    """Whether a first sentence gives a short answer, as opposed to opening an essay."""
    core = _core(lead, question.topic)
    if not core.words or lead.endswith(":"):
        return False
    names = {word.casefold() for word in re.findall(r"\b[A-Z\d]\w*", lead[1:] if core.echoed else lead)}
    named = [word for word in core.words if word not in COMMON]
    is_name = 0 < len(named) <= 4 and all(word in names for word in named)
    return is_name and (core.frame == "alone" or 2 * len(core.echoed) >= len(question.topic))


def _differing(ours: list[str], theirs: list[str]) -> list[tuple[list[str], str]] | None:
    """Each sentence that the other reply lacks, with that reply. None if they cannot be compared."""
    keys = [[" ".join(words(sentence)) for sentence in reply] for reply in (ours, theirs)]
    shared = set(keys[0]) & set(keys[1])
    checks = [
        (other, sentence)
        for reply, own, other in ((ours, keys[0], theirs), (theirs, keys[1], ours))
        for sentence, key in zip(reply, own, strict=True)
        if key not in shared
    ]
    # The same steps in another order are other instructions.
    in_order = [key for key in keys[0] if key in shared] == [key for key in keys[1] if key in shared]
    return checks if in_order and len(checks) <= _MOST_CHECKS else None


def _entail_each_other(ours: list[str], theirs: list[str], question: Question, judge: Judge) -> bool:
    checks = _differing(ours, theirs)
    if checks is None:
        return False
    new = [[sentence for other, sentence in checks if other is reply] for reply in (theirs, ours)]
    # Shared sentences cannot vouch for a changed one: a reply may go back on what it said earlier.
    if all(new) and len(ours) + len(theirs) > 8:
        checks = [(new[1] if other is theirs else new[0], sentence) for other, sentence in checks]
    given = details(question.focus)
    if any(details(sentence) - given - details(" ".join(other)) for other, sentence in checks):
        return False
    # The least familiar sentence is the likeliest to fail, and one failure settles it.
    checks.sort(key=lambda check: -len(topic(check[1]) - topic(" ".join(check[0]))))
    return all(
        judge(*_framed(excerpt(other, claim), claim, question))[0] >= _ENTAILED for other, claim in checks
    )


def _framed(premise: str, claim: str, question: Question) -> tuple[str, str]:
    """A fragment means something only as an answer to its question."""
    if question.focus and min(len(words(premise)), len(words(claim))) <= 6:
        return f"{question.focus} {premise}", f"{question.focus} {claim}"
    return premise, claim


def _conflict(ours: list[str], theirs: list[str], judge: Judge) -> bool:
    checks = _differing(ours, theirs)
    return checks is None or any(
        judge(excerpt(other, claim), claim)[1] >= _CONTRADICTED
        for other, claim in checks
        if claim not in (ours[0], theirs[0])
    )
