"""Reading and comparing numeric answers."""

import dataclasses
import re
from fractions import Fraction
from itertools import pairwise

from routing_core.answers.answer import Answer
from routing_core.answers.qualifiers import conflict, qualifiers
from routing_core.answers.quantities import Quantity, quantities, without_latex
from routing_core.answers.question import Question
from routing_core.answers.words import COMMON, GLUE, NEGATIONS, sentences, stem, topic, unmarked, words

_FILLER = GLUE | {
    "and",
    "or",
    "about",
    "approximately",
    "around",
    "roughly",
    "exactly",
    "total",
    "=",
    "≈",
    "~",
}
_CONCLUDES = re.compile(
    r"\W{0,4}(?:therefore|so|thus|hence|in total|in all|altogether|this means|finally)\b", re.I
)
_EXPLANATION = re.compile(r" \((?=[^)]{0,80}[a-z=])|,? (?:because|since|which|as)\b", re.I)
_EQUALS = re.compile(r"\b(?:equals|is equal to|adds up to|which (?:is|gives|makes)) (?=\$?-?\d)")
_IS = re.compile(r"(?<=[\d)?\"*]) is:? (?=\*{0,2}\$?-?\d)")
_UNORDERED = {stem(word) for word in ("roots", "solutions", "factors", "divisors", "zeros", "solve")}
_ARITHMETIC = re.compile(r"\d ?(?:[+*×÷^]|- |\\div) ?[$(]?\d|\\[a-z]|√|π|\d[xyn]\b")
_REASON = re.compile(r"\A(?:since|because|as) [^,]{0,200}, ", re.I)
_SOLVE_ALL = re.compile(r"\bsolve\b(?! for [a-z]\b(?!,| and))", re.I)
_UNKNOWN = re.compile(r"(?:^|[a-z,:] )([a-z]) ?= ?(-?\d[\d./]{0,40}?)\W{0,3}$")
# The answer is near the start or the end, however long the working between them.
_SENTENCES_READ = 40


def bare_number(span: str, question: Question) -> Answer | None:
    """The span as a number, if it holds nothing else."""
    text = unmarked(without_latex(span)).strip("*`\"' ")
    text = re.sub(r"^[a-zA-Z] ?= ?(?=[^=]*$)", "", text)
    if (
        len(text) > 200
        or not (found := quantities(text))
        or _ARITHMETIC.search(re.sub(r"[x*] ?10\^", "", text))
    ):
        return None
    edges = [0, *(edge for quantity in found for edge in quantity.span), len(text)]
    rest = " ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    # Brackets tell intervals apart, and a leading zero marks a code, not an amount.
    echoed = question.topic if question.asks_open_fact else frozenset()
    others = [word for word in words(rest) if word not in _FILLER and stem(word) not in echoed]
    if others or "version" in question.topic or "[" in rest or "]" in rest or re.match(r"0\d+$", text):
        return None
    return _answer(found, text, question, keep_nouns=True)


def stated_number(span: str, question: Question) -> Answer | None:
    """The number in a sentence that gives the answer."""
    text = _EQUALS.sub("= ", without_latex(span))
    if (working := _ARITHMETIC.search(text)) and not NEGATIONS & set(words(text)):
        text = text[: working.start()] + _IS.sub(" = ", text[working.start() :])
    if "=" in text and not re.search(r"(?:,| and| or) [a-z] ?=", text):
        outside = re.sub(r"\([^()]{0,200}=[^()]{0,200}\)", "", text)
        text = outside.rpartition("=")[2]
    if _ARITHMETIC.search(head := _EXPLANATION.split(text, maxsplit=1)[0]) and "10^" not in head:
        return None
    bold = [part for part in re.findall(r"\*\*([^*]{1,200})\*\*", text) if re.search(r"\d", part)]
    for part in (" ".join(bold), unmarked(head), unmarked(text)):
        found = [quantity for quantity in quantities(part) if quantity.bound != "not"]
        # "One" is often a pronoun.
        found = [
            q for q in found if part[slice(*q.span)].strip().lower().split()[0] != "one" or q.value != 1
        ] or found
        new = [quantity for quantity in found if quantity.value not in question.given]
        counted = [quantity for quantity in new or found if stem(quantity.noun) in question.counted]
        chosen = list({quantity.value: quantity for quantity in counted or new or found}.values())
        if len(chosen) > 1 and not new and question.counted:
            return None  # It only repeats the problem.
        if chosen:
            return _answer(chosen, text, question, keep_nouns=not question.counted)
    return None


def concluding_number(text: str, question: Question) -> Answer | None:
    """The number that a worked reply arrives at, for a question that asks for one."""
    parts = sentences(text)
    parts = parts if len(parts) <= _SENTENCES_READ else parts[:2] + parts[-_SENTENCES_READ:]
    parts = [part for part in parts if len(part) < 2000 and not part.endswith(":")]
    if _SOLVE_ALL.search(question.focus) and (solved := _solved(parts, question)):
        return solved
    values = {i: {q.value for q in quantities(without_latex(part))} for i, part in enumerate(parts)}
    numeric = [i for i in values if values[i]]
    if not numeric:
        said = words(" ".join(parts[-1:]))
        none = said[:1] == ["none"] or any(
            a == "no" and stem(b) in question.counted for a, b in pairwise(said)
        )
        return bare_number("0", question) if none and question.counted else None
    overlap = {i: len(topic(parts[i]) & question.topic) for i in numeric}
    concluding = [i for i in numeric if _CONCLUDES.match(parts[i])]
    working = [i for i in numeric if "=" in parts[i] and not re.match(r"\W*(?:check|verif)", parts[i], re.I)]
    if concluding or working:
        candidates = [i for i in numeric if i >= max(concluding + working)]
    else:
        candidates = [i for i in numeric if values[i] - question.given] or numeric
        if len(candidates) > 1 and not any(overlap[i] for i in candidates):
            # Nothing says which figure is the answer, so replies must share them all.
            return stated_number(" ".join(parts[i] for i in candidates), question)
    best = max(candidates, key=lambda i: (overlap[i], i))
    return stated_number(parts[best], question)


def _solved(parts: list[str], question: Question) -> Answer | None:
    """The last value of each of the question's unknowns, if there are several."""
    values = {match[1]: match[2] for part in parts if (match := _UNKNOWN.search(without_latex(part)))}
    unknowns = sorted(values.keys() & set(words(question.focus)))
    if len(unknowns) < 2:
        return None
    return stated_number(", ".join(f"{name} = {values[name]}" for name in unknowns), question)


def _answer(found: list[Quantity], text: str, question: Question, *, keep_nouns: bool) -> Answer:
    asked = question.focus.lower()
    found = [
        dataclasses.replace(
            quantity,
            noun=quantity.noun if keep_nouns and not quantity.unit else "",
            bound="" if quantity.bound in asked else quantity.bound,
        )
        for quantity in found
    ]
    if question.topic & _UNORDERED and "(" not in text and "=" not in text:
        found.sort(key=str)
    if len(found) == 2 and (total := _compound(*found)):
        found = [total]
    # "Does not have 5" is not 5, but "5, not 6" is.
    clause = _REASON.sub("", text[: found[0].span[0]])
    denied = bool(NEGATIONS & set(words(clause)) - set(words(asked)) - COMMON)
    denied = denied and not found[0].bound and "not" not in asked.replace("n't", " not")
    key = tuple(found), qualifiers(text, question.topic), denied
    return Answer("number", key, ", ".join(map(str, found)))


def _compound(large: Quantity, small: Quantity) -> Quantity | None:
    """Two hours and thirty minutes, as one quantity."""
    if not (
        large.unit and small.unit and isinstance(large.value, Fraction) and isinstance(small.value, Fraction)
    ):
        return None
    part = small.value * small.unit[1] / large.unit[1]
    if (
        large.unit[0] != small.unit[0]
        or large.unit == small.unit
        or small.span[0] - large.span[1] > 5
        or part >= 1
    ):
        return None
    return dataclasses.replace(large, value=large.value + part)


def is_plain(answer: Answer) -> bool:
    """Whether a number is shown in full, with no unit left out."""
    assert isinstance(answer.key, tuple)
    return not any(quantity.unit or quantity.noun or quantity.per for quantity in answer.key[0])


def same_numbers(first: Answer, second: Answer, question: Question) -> bool:
    """A detail that only one reply gives, such as a unit, is no disagreement."""
    assert isinstance(first.key, tuple)
    assert isinstance(second.key, tuple)
    (ours, our_way, we_deny), (theirs, their_way, they_deny) = first.key, second.key
    if len(ours) != len(theirs) or we_deny != they_deny or conflict(our_way, their_way):
        return False
    return all(_same(a, b, question) for a, b in zip(ours, theirs, strict=True))


def _same(a: Quantity, b: Quantity, question: Question) -> bool:
    if a.bound != b.bound or _clash(a.per, b.per) or _clash(a.unit or a.noun, b.unit or b.noun):
        convertible = a.bound == b.bound and a.unit and b.unit and a.unit[0] == b.unit[0]
        if not convertible or _clash(a.per, b.per):
            return False
    if isinstance(a.value, str) or isinstance(b.value, str):
        return a.value == b.value
    if a.unit and b.unit:
        return a.value * a.unit[1] == b.value * b.unit[1]
    for percent, plain in ((a, b), (b, a)):
        if (
            percent.unit
            and percent.unit[0] == "%"
            and question.topic & {"probability", "fraction", "proportion"}
        ):
            return Fraction(percent.value) / 100 == plain.value
    return a.value == b.value


def _clash(ours: object, theirs: object) -> bool:
    return bool(ours and theirs and ours != theirs)
