"""Splitting text into sentences and words."""

import re
import unicodedata

GLUE = frozenset(
    [
        "a",
        "an",
        "the",
        "is",
        "are",
        "was",
        "were",
        "be",
        "been",
        "being",
        "am",
        "it",
        "its",
        "it's",
        "this",
        "that",
        "that's",
        "these",
        "those",
        "there",
        "they",
        "he",
        "she",
        "of",
        "in",
        "on",
        "at",
        "by",
        "as",
        "do",
        "does",
        "did",
        "has",
        "have",
        "had",
        "so",
        "thus",
        "therefore",
        "hence",
    ]
)
"""Words that carry no answer when they stand at its edge."""

COMMON = GLUE | frozenset(
    [
        "what",
        "which",
        "who",
        "whom",
        "whose",
        "when",
        "where",
        "why",
        "how",
        "many",
        "much",
        "and",
        "or",
        "to",
        "for",
        "from",
        "with",
        "into",
        "than",
        "then",
        "if",
        "his",
        "her",
        "their",
        "him",
        "them",
        "i",
        "you",
        "we",
        "my",
        "your",
        "our",
        "me",
        "us",
        "will",
        "would",
        "can",
        "could",
        "should",
        "all",
        "also",
        "now",
        "each",
    ]
)

NEGATIONS = frozenset(
    ["no", "not", "never", "none", "nor", "neither", "nobody", "nothing", "nowhere", "without"]
)

_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt|vs|Rs|Jr|Sr))(?<!\b(?:Mrs|e\.g|i\.e|a\.m|p\.m|Inc))"
_SENTENCE_END = re.compile(
    rf"\n|(?<=[。！？])|(?:(?<=[!?])|(?<=\.)(?<={_ABBREVIATION}\.)|(?<=[.!?][\"*)])) (?![a-z])"
)
_BULLET = re.compile(r"^[ \t]{0,12}(?:[-*•]|\d{1,2}[.)]|#{1,6})[ \t]+(?=\D)", re.MULTILINE)
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3})(?=[^\s*])([^*\n]{1,400})(?<=\S)\1(?![\w*])")
_CONTRACTION = re.compile(r"\b(?:can't|cannot|won't)\b|n't\b")
# Signs and symbols are words too: C and C++, -4 and 4, or two emoji are different answers.
_WORD = re.compile(
    r"\[-?[\w.]{1,20}, ?-?[\w.]{1,20}\)|\(-?[\w.]{1,20}, ?-?[\w.]{1,20}\]"  # A half-open interval.
    r"|(?:(?<!\w)[-.]{1,2}(?=\w))?\w+(?:(?:['.@/]|(?<=\d)[:,-](?=\d))\w+)*"
    r"|[^\w\s.,;:!?'\"`()\[\]—。，、；：！？¿¡-]|(?<=\w)-(?!\w)|(?<= )-(?= ?\d)|!(?==)"
)
_TYPOGRAPHY = str.maketrans(
    {"’": "'", "‘": "'", "“": '"', "”": '"', "−": "-", "–": "-", "‑": "-", "⁄": "/", "\r": None}
)
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_RAISED = re.compile("[⁻⁰¹²³⁴-⁹]+")


def tidy(text: str) -> str:
    """Plain characters for typographic ones, without letting 3¼ become 31/4 or 10² become 102."""
    if text.isascii():
        return text.replace("\r", "").strip()
    text = _RAISED.sub(r"^\g<0>", _VULGAR.sub(r" \g<0>", text))
    return unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY).strip()


def unmarked(text: str) -> str:
    return _EMPHASIS.sub(r"\2", text)


def sentences(text: str) -> list[str]:
    parts = (part.strip() for part in _SENTENCE_END.split(_BULLET.sub("", text)))
    return [part for part in parts if part]


def words(text: str) -> list[str]:
    whole = {"can't": "can not", "cannot": "can not", "won't": "will not", "n't": " not"}
    return _WORD.findall(_CONTRACTION.sub(lambda match: whole[match[0]], unmarked(text).casefold()))


def stem(word: str) -> str:
    """Enough to match a question's words in its answer."""
    word = word.removesuffix("'s")
    for ending in ("ing", "ed", "es", "s", "e"):
        if word.endswith(ending) and len(word) > len(ending) + 2:
            return word[: -len(ending)]
    return word


def topic(text: str) -> frozenset[str]:
    return frozenset(stem(word) for word in words(text) if word not in COMMON and word[0].isalnum())
