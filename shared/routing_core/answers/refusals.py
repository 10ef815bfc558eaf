"""Recognising a reply that refuses, or says that it does not know."""

import re

from routing_core.answers.words import sentences

_NOT = r"(?:n't| not)"
_PERSONAL = re.compile(
    rf"\bI (?:\w{{1,10}}ly |just |still )?do{_NOT} (?:\w{{1,10}}ly )?(?:know|recall|remember|"
    r"have (?:\w{1,12} ){0,3}(?:information|access|data|knowledge|answer|context|details|way"
    r"|ability|personal))"
    r"|\bI(?:'m| am) (?:\w{1,10}ly )?(?:not (?:\S{1,10} )?(?:sure|certain|aware|familiar|able|allowed)|"
    r"unsure|uncertain|unable|(?:just|only) guessing)"
    r"|\bI (?:can't|cannot|can not|couldn't|could not|won't|will not|was unable to|wasn't able to) "
    r"(?:\w{1,10}ly )?(?:help(?! but)|answer|assist|provide|determine|say|tell|find|give|do|comply"
    r"|fulfil|share|"
    r"confirm|verify|access|know|be (?:sure|certain|able)|offer|discuss|advise|recall|remember|predict|solve|"
    r"calculate|support|continue|complete|create|write|generate|disclose|engage|work)"
    r"|\bI (?:have no (?:idea|clue|information|way)|(?:must|have to) (?:decline|refuse)|refuse)"
    r"|^\W{0,3}(?:no idea|no clue|not sure|don't know|dunno|idk|hard to say|beats me)\b"
    r"|\b(?:sorry|apologies|apologi[sz]e|unfortunately|afraid)\b[^.]{0,40}\b(?:I|that|this|it) "
    r"(?:can't|cannot|can not)\b"
    r"|不知道|无法(?:回答|确定|提供)|不确定|わかりません|分かりません|모르겠"
    r"|не знаю|не могу (?:ответить|помочь)"
    r"|\bno lo s[eé]\b|\bno sé\b|\bno puedo\b|\bje ne (?:sais|peux) pas|\bweiß (?:ich |es )?nicht"
    r"|\bnão sei\b|\bnon lo so\b",
    re.I,
)
_SOURCE = r"(?:context|passages?|texts?|documents?|information|sources?|articles?|excerpts?|problem|question)"
_TOLD = r"(?:mention|provid|specif|stat|giv|includ|contain|address|discuss|indicat|detail|describ|nam)"
_IMPERSONAL = re.compile(
    rf"\b{_SOURCE} (?:\w{{1,10}} ){{0,2}}(?:does|do|did){_NOT} (?:\w{{1,10}}ly )?(?:{_TOLD}|say"
    rf"|tell|answer|offer)"
    rf"|(?:n't|\bnot) (?:\w{{1,10}}ly )?(?:{_TOLD}\w{{1,3}}|available|found|present|covered) (?:\w{{1,10}} )?"
    rf"(?:in|by|within) (?:\w{{1,10}} ){{1,2}}{_SOURCE}"
    r"|^(?:could|can) you (?:please )?(?:provide|clarify|specify)\b|^please (?:provide|clarify"
    r"|specify) (?:me|more)"
    r"|\b(?:is|are|was) not (?:\w{1,10}ly )?(?:mentioned|specified|stated|known)\W{0,2}$"
    r"|\b(?:can't|cannot|can not|could not) be (?:\w{1,10}ly )?(?:determined|answered|worked out"
    r"|known|inferred)"
    r"|\b(?:impossible|not possible|unable|no way) to (?:\w{1,10}ly )?(?:determine|answer|say|tell|know)"
    r"|(?:\bnot|n't) (?:\w{1,8} )?(?:enough|sufficient) (?:information|context|data)"
    r"|\binsufficient (?:information|context|data)|\bno (?:\w{1,10} )?(?:information"
    r"|mention) (?:about|on|of|in|is|regarding)"
    r"|^\W{0,3}(?:(?:it|the answer) is |it's )?(?:unknown|unclear|uncertain|unsure|unanswerable|n/a"
    r"|no answer|"
    r"no information|not (?:known|mentioned|specified|stated|provided))\W{0,3}$",
    re.I,
)
_QUOTED = re.compile(r'(?<=\w )"[^"\n]{1,200}"|(?<=: )"[^"\n]{1,200}"')
_EDGE = 1500


def disclaims(text: str) -> bool:
    """The model says so of itself, which no guess beside it outweighs."""
    return any(_PERSONAL.search(sentence) for sentence in _edges(text))


def finds_no_answer(text: str) -> bool:
    """The reply says that the question or its sources hold no answer."""
    return any(_IMPERSONAL.search(sentence) for sentence in _edges(text))


def _edges(text: str) -> list[str]:
    """Doubt in the middle of a reply is part of its working."""
    head, tail = (sentences(_QUOTED.sub("", part)) for part in (text[:_EDGE], text[-_EDGE:]))
    return list(dict.fromkeys(head[:2] + tail[-1:]))
