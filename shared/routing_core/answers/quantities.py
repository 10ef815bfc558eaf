"""Finding the numbers in a text, with their units and qualifiers."""

import re
from dataclasses import dataclass, field
from fractions import Fraction

from routing_core.answers.units import known_unit
from routing_core.answers.words import COMMON, stem

_SMALL = {
    word: value
    for value, word in [
        *enumerate(
            [
                "zero",
                "one",
                "two",
                "three",
                "four",
                "five",
                "six",
                "seven",
                "eight",
                "nine",
                "ten",
                "eleven",
                "twelve",
                "thirteen",
                "fourteen",
                "fifteen",
                "sixteen",
                "seventeen",
                "eighteen",
                "nineteen",
            ]
        ),
        *zip(
            range(20, 100, 10),
            ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"],
            strict=True,
        ),
    ]
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12}
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9, "万": 10**4, "亿": 10**8}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
_BOUNDS = {
    **dict.fromkeys(["at least", "no less than", "no fewer than", "≥", ">=", "or more"], "at least"),
    **dict.fromkeys(["at most", "no more than", "up to", "≤", "<=", "or less", "or fewer"], "at most"),
    **dict.fromkeys(["more than", "greater than", "over", "above", ">"], "more than"),
    **dict.fromkeys(["less than", "fewer than", "under", "below", "<"], "less than"),
    **dict.fromkeys(["not", "isn't", "rather than", "instead of"], "not"),
    "±": "±",
}

_UNITS_WORD, _SCALE_WORD = "|".join(sorted(_SMALL, key=len, reverse=True)), "|".join(_SCALES)
_NUMBER = re.compile(
    rf"""
    (?<![A-Za-z\d_.])
    (?P<sign>(?<![)%])-|(?<!\d\ )minus\ |negative\ )? (?P<currency>[$€£¥₹])?\ ?(?P<late_sign>(?<=[$€£¥₹])-)?
    (?:
        (?P<clock>\d{{1,2}}(?::\d\d){{0,2}}\ ?[ap]\.?m\b)
      | (?P<label>\d{{1,9}}(?:(?::\d{{1,9}}){{1,4}}|(?:\.\d{{1,9}}){{2,5}}|(?:[/-]\d{{1,4}}){{2}})(?!\d)
            |\d{{200,}})
      | (?:(?P<whole>\d{{1,9}})\ (?:and\ )?)?(?P<over>\d{{1,30}})\ ?/\ ?(?P<under>0*[1-9]\d{{0,30}})(?!\.?\d)
      | (?P<digits>(?:[1-9]\d{{0,2}}(?:,\d\d){{0,4}}(?:,\d{{3}}){{1,20}}(?!\d)
            |[1-9]\d{{0,2}}(?:\ \d{{3}}){{1,8}}(?!\d)|\d+)
            (?:\.\d{{1,200}})?|\.\d{{1,200}})
        (?:(?:e|\ ?[x×*]\ ?10\^[{{(]?)(?P<power>[-+]?\d{{1,3}})(?!\d)[}})]?)?
      | (?P<words>(?:{_UNITS_WORD}|half|a(?=\ (?:{_SCALE_WORD}|third|quarter)))\b
            (?:(?:[ -]|(?<=hundred)\ and\ |(?<=thousand)\ and\ )(?:{_UNITS_WORD}|{_SCALE_WORD})\b){{0,20}})
        (?:[ -](?P<part>{"|".join(_PARTS)})s?\b)?
    )
    (?P<half>\ and\ a\ half)?
    (?:\ ?(?P<scale>(?:{_SCALE_WORD})\b|[万亿]))?
    """,
    re.VERBOSE | re.I,
)
_UNIT = re.compile(
    r"[ -]?(?:(?:more|fewer|less|extra|business|working|calendar|full|whole) )?"
    r"(?P<power>square |sq\.? |cubic )?"
    r"(?:(?:degrees? |° ?)(?P<scale>[CF])(?:elsius|ahrenheit)?\b|(?P<name>[%°$€£¢]|per cent|[^\W\d_]{1,20}))"
    r"(?:\^(?P<exponent>[23]))?(?:(?:/| per | an? | each | every )(?P<per>[^\W\d_]{1,20}))?"
)
_BOUND = re.compile(rf"(?<![a-z])({'|'.join(sorted(_BOUNDS, key=len, reverse=True))}) ?$|^ (or \w+)", re.I)
_NO_UNIT = COMMON | {"more", "less", "fewer", "left", "total", "because", "since", "after", "exactly", "not"}
_LATEX = [
    (re.compile(r"(?<=\d)(?=\\[dt]?frac)"), " "),
    (re.compile(r"\\[dt]?frac(?:\{(-?\d{1,30})\}|(\d))(?:\{(\d{1,30})\}|(\d))"), r"\1\2/\3\4"),
    (re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{ ?([^{}]{0,200})\}"), r" \1"),
    (re.compile(r"\$(?=\S)([^$\n]{1,200})(?<=[^\s\\])\$(?!\d)"), r"\1"),
    (re.compile(r"\{,\}|,\\!"), ","),
    (re.compile(r"\^\{?\\circ\}?"), "°"),
    (re.compile(r"\\times|\\cdot"), "*"),
    (re.compile(r"\\[()\[\],;! ]|\$\$"), " "),
    (re.compile(r"\\(?=[$%])"), ""),
    (re.compile(r"[ \t]{2,}"), " "),
]


@dataclass(frozen=True)
class Quantity:
    value: Fraction | str
    """A string for times, dates, ratios and versions, which agree only when they read the same."""
    unit: tuple[str, Fraction] | None = None
    per: tuple[str, Fraction] | None = None
    bound: str = ""
    noun: str = ""
    """The word that follows, where it is no unit that we know."""
    span: tuple[int, int] = field(default=(0, 0), compare=False)

    def __str__(self) -> str:
        value = self.value
        if isinstance(value, Fraction) and value.denominator > 1 and 10**30 % value.denominator == 0:
            digits = str(int(abs(value) * 10**30)).zfill(31)
            value = f"{'-' * (value < 0)}{digits[:-30]}.{digits[-30:].rstrip('0')}"
        return f"{self.bound} {value}".strip()


def without_latex(text: str) -> str:
    for pattern, plain in _LATEX:
        text = pattern.sub(plain, text)
    return text.strip()


def quantities(text: str) -> list[Quantity]:
    found = []
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        if text[start - 1 : start] == "^":
            continue
        value, currency = _value(match), match["currency"]
        unit, per, noun = known_unit(currency) if currency else None, None, ""
        if after := _UNIT.match(text, end):
            name = f"°{after['scale']}" if after["scale"] else after["name"].replace("per cent", "%")
            is_suffix = name.lower() in _SUFFIXES and after[0][0] != " " and (currency or name in "kK")
            if is_suffix and isinstance(value, Fraction):
                value *= _SUFFIXES[name.lower()]
            elif currency and name.lower() in ("per", "a", "an", "each"):
                per = _measure("".join(text[after.end("name") : end + 30].split()[:1]).rstrip(".,"))
            elif known := known_unit(name):
                power = int(after["exponent"] or {"s": 2, "c": 3}.get((after["power"] or " ")[0], 1))
                unit = unit or (known[0] + "^" * (power - 1), known[1] ** power)
            elif name.lower() not in _NO_UNIT:
                noun = name if len(name) <= 3 else stem(name.lower())
            if name.lower() not in _NO_UNIT:
                per, end = per or _measure(after["per"] or ""), after.end()
        bound = _BOUND.search(text[max(start - 16, 0) : start]) or _BOUND.match(text[end : end + 10])
        kind = _BOUNDS.get((bound[1] or bound[2]).lower(), "") if bound else ""
        found.append(Quantity(value, unit, per, kind, noun, (start, end)))
    return found


def _measure(name: str) -> tuple[str, Fraction] | None:
    return known_unit(name) or ((stem(name), Fraction(1)) if name else None)


def _value(match: re.Match[str]) -> Fraction | str:
    if match["clock"] or match["label"]:
        return re.sub(
            r"[ .](?=[ap]|m)|:00(?= ?[ap])|^0(?=\d:)", "", (match["clock"] or match["label"]).lower()
        )
    if match["under"]:
        value = int(match["whole"] or 0) + Fraction(int(match["over"]), int(match["under"]))
    elif match["digits"]:
        value = Fraction(re.sub("[, ]", "", match["digits"])) * Fraction(10) ** int(match["power"] or 0)
    else:
        value = _spelt(match["words"].lower()) / _PARTS.get((match["part"] or "").lower(), 1)
    value += Fraction(1, 2) if match["half"] else 0
    value *= (_SCALES | _SUFFIXES).get((match["scale"] or "").lower(), 1)
    return -value if match["sign"] or match["late_sign"] else value


def _spelt(phrase: str) -> Fraction:
    total, current = Fraction(0), Fraction(0)
    for word in re.split("[ -]", phrase):
        scale = _SCALES.get(word, 0)
        if scale >= 1000:
            total, current = total + current * scale, Fraction(0)
        elif scale:
            current *= scale
        elif word != "and":
            part = {"a": Fraction(1), "half": Fraction(1, 2)}.get(word) or Fraction(_SMALL.get(word, 0))
            # "Nineteen eighty" is a year, not ninety-nine.
            current = current * 100 + part if part >= 10 and current % 100 else current + part
    return total + current
