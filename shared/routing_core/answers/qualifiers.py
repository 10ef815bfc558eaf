"""Words beside a number that change what it means: $10 monthly is not $10 a year."""

import re

from routing_core.answers.words import stem, words

Qualifiers = frozenset[tuple[str, frozenset[str]]]
"""For each respect in which a sentence qualifies its number, how."""

# respect: its alternatives, each with the words that say it.
_TABLE = {
    "direction": (
        "increase gain profit rise rose grew higher above north east later",
        "decrease loss lose lost fall fell drop lower below south west earlier",
    ),
    "period": (
        "hourly",
        "daily",
        "weekly",
        "biweekly fortnightly",
        "monthly",
        "quarterly",
        "yearly annually annual annum",
    ),
    "times": ("once", "twice", "thrice"),
    "days": ("business working", "calendar"),
    "era": ("ad ce", "bc bce"),
    "tax": ("including inclusive gross", "excluding exclusive net"),
    "pay": ("paid", "unpaid"),
    "currency": tuple("usd cad aud nzd sgd hkd mxn chf cny jpy sek nok dkk".split()),
    "zone": ("utc gmt", "cet", "est edt", "cst cdt", "pst pdt", "ist"),
}
_MEANINGS = {
    stem(word): (respect, names.split()[0])
    for respect, alternatives in _TABLE.items()
    for names in alternatives
    for word in names.split()
}
_THAN = re.compile(r"\bthan ([A-Z][a-z]+)")
_PHRASES = [
    (re.compile(r"(?:\b(?:per|an?|each|every) |/)(hour|day|week|month|quarter|year)\b"), r" \1ly"),
    (re.compile(r"\bdayly\b"), "daily"),
    (re.compile(r"\b(US|CA|AU|NZ|HK)\$"), r"\1D "),
    (re.compile(r"\bA\$"), "AUD "),
    (re.compile(r"\bC\$"), "CAD "),
    (re.compile(r"\b(?:plus|before) (?=tax|VAT)"), "excluding "),
    (re.compile(r"\bafter (?=tax|VAT)"), "including "),
    (re.compile(r"\b(minute|hour|day|week|month|year)s? before\b"), r"\1 earlier"),
    (re.compile(r"\b(minute|hour|day|week|month|year)s? after\b"), r"\1 later"),
    (
        re.compile(r"\b(?:context|text|passage|information|table|shown|given|stated|the) (?:above|below)\b"),
        "",
    ),
]


def qualifiers(text: str, asked: frozenset[str]) -> Qualifiers:
    """A word of the question's counts only alone: "the profit fell" is a fall, and "a profit" is no loss."""
    for pattern, word in _PHRASES:
        text = pattern.sub(word, text)
    own = {"compared with": set(names)} if (names := _THAN.findall(text)) else {}
    echoed: dict[str, set[str]] = {}
    for word in filter(_MEANINGS.__contains__, map(stem, words(text))):
        respect, meaning = _MEANINGS[word]
        meanings = (echoed if word in asked else own).setdefault(respect, set())
        # The first period is the number's own: "$10 a month, billed annually".
        if not (meanings and respect == "period"):
            meanings.add(meaning)
    return frozenset((respect, frozenset(meanings)) for respect, meanings in (echoed | own).items())


def conflict(ours: Qualifiers, theirs: Qualifiers) -> bool:
    said = dict(ours)
    return any(said.get(respect, meanings) != meanings for respect, meanings in theirs)
