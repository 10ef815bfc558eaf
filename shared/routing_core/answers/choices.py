"""Answers from a closed set: lettered options, and yes or no."""

import re

from routing_core.answers.answer import Answer
from routing_core.answers.numbers import bare_number, same_numbers
from routing_core.answers.prose import at_odds
from routing_core.answers.quantities import quantities, without_latex
from routing_core.answers.question import Question
from routing_core.answers.words import GLUE, NEGATIONS, sentences, unmarked, words
from routing_core.entailment import Judge

_LETTER = r"[(\[\"'*]{0,3}([A-Za-z])[)\]\"'*]{0,3}"
_LEAD = re.compile(
    rf"\W{{0,4}}(?:(?i:it's|it is|both|either|options?|choices?"
    rf"|letter) ){{0,2}}{_LETTER}(?![\w'])(?!\.\w|-\w)"
)
_NEXT = re.compile(
    rf" ?(,? ?and|,? ?or(?: maybe| possibly)?|[,&/]) ?(?i:option )?{_LETTER}(?![\w'])(?! (?:is|was)\b)"
)
_PICKED = re.compile(
    rf"(?i:\b(?:choose|select|pick|go with|say|it's|it is|leaves"
    rf"|completion\b[^.]{{0,30}} is) (?:option |choice )?)"
    rf"{_LETTER}(?=[.:,!]|\s*$)|(?<![\w']){_LETTER} is (?:the )?(?:correct|right|best|answer)"
)
_NAMED = re.compile(
    r"(?i:\b(?:option|choice) )\(?([A-Z])\b|\(([A-Z])\)|\*\*([A-Z])(?:[.):]|\*\*)|\bis:? ([A-Z])[.):]"
)
_REJECTS = NEGATIONS | {"incorrect", "wrong", "unlikely", "false", "out", "eliminate", "except"}
_YES_NO = re.compile(
    r"\W{0,4}(?:(?:well|so|therefore|thus|in short)[,:] )?"
    r"(?:(?P<yes>yes|yeah|yep|true|correct|absolutely|definitely|sí|oui|ja|是的)|"
    r"no|nope|false|incorrect|(?:absolutely|definitely|certainly) not|not at all|non|nein|不是)"
    r"(?=[*\"')]{0,3}(?:[.,!;:。]| ?[-—(]|$| (?:it|they|he|she|you|we|because)\b(?!\w)))(?!-\w)",
    re.I,
)


def read_choice(text: str, question: Question, *, stated: bool) -> Answer | None:
    """The option that `text` picks. `stated` says that it follows a cue such as "Answer:"."""
    parts = sentences(without_latex(text[:2000]))
    if not parts:
        return None
    letters = _leading(parts[0], question, stated) or _by_text(parts[0], question, exactly=True)
    if not stated and len(parts) > 1:
        # A reply that goes through the options in turn starts with one that it may reject.
        reviewed = {letter for part in parts if (letter := _leading(part, question, stated=False))}
        letters = letters if len(reviewed) < 2 else ""
    last = parts[0] if stated else sentences(without_latex(text[-2000:]))[-1]
    picked = {
        (match[1] or match[2])
        for match in _PICKED.finditer(last)
        if not NEGATIONS & set(words(last[: match.start()])[-3:])
    }
    letters = _only(picked, question) or letters or _mentioned(last, question)
    if not letters and not stated and len(parts) <= 3:
        letters = _mentioned(" ".join(parts), question)
    return Answer("choice", letters, letters) if letters else None


def lone_letter(span: str) -> Answer | None:
    """An option's letter, where the options themselves were not given."""
    match = re.match(r"[(\"'*]{0,3}([A-Z])(?:[)\"'*]{0,3}\.?$|[\"']?\)|: )", without_latex(span[:200]))
    return Answer("choice", match[1], match[1]) if match and not _NEXT.match(span, match.end()) else None


def _leading(sentence: str, question: Question, stated: bool) -> str:
    match = _LEAD.match(sentence)
    if not match:
        return ""
    letters, end = [match[1]], match.end()
    while (more := _NEXT.match(sentence, end)) and not re.match(r"[aAI] [a-z]", sentence[more.start(2) :]):
        if "or" in more[1] or "/" in more[1]:
            return ""
        letters, end = [*letters, more[2]], more.end()
    rest = sentence[end:]
    if sentence[end - 1].isalpha() and re.match(r" [^-(]", rest):
        # "A", "a" and "I" are also words, and any letter can be a variable.
        is_word = letters[-1] in "AI" and not re.match(r" (?:because|since|as|is)\b", rest)
        names_it = words(rest) == words(question.options.get(letters[-1], ""))
        if not names_it and (is_word or letters[-1].islower() or not stated):
            return ""
    if re.match(r"[^.]{0,80}\b(?:is (?:not correct|incorrect|wrong))", rest) and "," not in rest:
        return ""
    chosen = sorted({letter.upper() for letter in letters})
    return ", ".join(chosen) if all(_only({letter}, question) for letter in chosen) else ""


def _only(letters: set[str], question: Question) -> str:
    valid = {letter for letter in letters if letter in (question.options or "ABCDEFGHIJ")}
    return valid.pop() if len(valid) == 1 else ""


def _mentioned(sentence: str, question: Question) -> str:
    """The one option that a sentence names without rejecting it."""
    sentence = re.split(r",? (?:because|since)\b|, (?:not|though|although)\b", sentence)[0]
    named = {"".join(match.groups("")) for match in _NAMED.finditer(sentence)}
    letter = _only(named, question) if named else _by_text(sentence, question, exactly=False)
    own = {*words(question.options.get(letter, "")), *words(question.focus)}
    return "" if (_REJECTS | {"or"}) & set(words(sentence)) - own else letter


def _by_text(sentence: str, question: Question, *, exactly: bool) -> str:
    said = f" {_phrase(sentence)} "
    phrases = {letter: f" {_phrase(option)} " for letter, option in question.options.items()}
    if exactly:
        number = bare_number(sentence, question)
        values = (
            {c: bare_number(option, question) for c, option in question.options.items()} if number else {}
        )
        equal = {
            c for c, value in values.items() if number and value and same_numbers(number, value, question)
        }
        return _only({letter for letter, phrase in phrases.items() if phrase == said} or equal, question)
    found = {letter: phrase for letter, phrase in phrases.items() if phrase.strip() and phrase in said}
    # A number inside a sum is working, not a choice.
    if re.search(r"\d ?[-+*/] ?\(?\d", sentence.rpartition("=")[2]):
        return ""
    longest = {
        c for c, phrase in found.items() if not any(phrase in o and phrase != o for o in found.values())
    }
    return _only(longest, question)


def _phrase(text: str) -> str:
    said = words(text)
    return " ".join([word for word in said if word not in GLUE] or said)


def read_yes_no(text: str, *, with_rest: bool = False) -> Answer | None:
    """The verdict that opens or closes a reply, with its figures, and perhaps its other words."""
    head, tail = sentences(unmarked(text[:2000])), sentences(unmarked(text[-2000:]))
    found = [(match, part) for part in head[:1] + tail[-1:] if (match := _YES_NO.match(part))]
    verdicts = {"yes" if match["yes"] else "no" for match, _ in found}
    if len(verdicts) != 1 or re.search(r"\b(?:and|or|but|otherwise) no(?:[.,;]| if|$)", found[0][1], re.I):
        return None
    verdict = verdicts.pop()
    figures = frozenset(q.value for q in quantities(found[0][1]))
    rest = _YES_NO.sub("", " ".join(head[:3]), count=1).lstrip(" .,!;:-—") if with_rest else ""
    return Answer("yes_no", (verdict, figures, rest), verdict)


def same_verdict(first: Answer, second: Answer, judge: Judge) -> bool:
    """ "Yes, within 30 days" agrees with "Yes", but not with "Yes, within 60 days"."""
    assert isinstance(first.key, tuple)
    assert isinstance(second.key, tuple)
    (ours, our_figures, our_rest), (theirs, their_figures, their_rest) = first.key, second.key
    if ours != theirs or not (our_figures <= their_figures or their_figures <= our_figures):
        return False
    return not (our_rest and their_rest and at_odds(our_rest, their_rest, judge))
