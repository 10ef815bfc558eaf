"""What a prompt asks for, which decides how its replies are read."""

import functools
import re
from dataclasses import dataclass
from fractions import Fraction

from routing_core.answers.quantities import Quantity, quantities
from routing_core.answers.words import sentences, tidy, topic

_OPTION = re.compile(r"(?:^[ \t*-]{0,8}|(?<=\s))\(?([A-Za-z])(?:\)|\.|:)\*{0,2}[ \t]+(?=\S)", re.MULTILINE)
_LABEL = re.compile(
    r"^[ \t]{0,8}(?:question|query|q|the original query is as follows):\s", re.I | re.MULTILINE
)
_TASK = re.compile(
    r"(?:please )?(?:write|explain|describe|summari[sz]e|translate|list|compare|draft|rewrite"
    r"|extract|tell)\b",
    re.I,
)
_CLAUSE = r"(?:^|[,:;.] ?|\b(?:then|so|but) )"
_NUMBER = re.compile(
    r"\bhow (?:many|much|long|far|old|tall|high|deep|wide|heavy|fast|big|large)\b"
    r"|\b(?:what|which) (?:percent|percentage|fraction|share|proportion|number|year)\b"
    rf"|{_CLAUSE}(?:calculate|compute|evaluate|solve)\b"
    r"|\b(?:what(?:'s| is| was| are| were| will be| would be)|find) (?:"
    r"[-$(]{0,2}\d[\d.,]{0,20}\)? ?(?:[-+*/x×÷^%]|times|plus|minus|divided|multiplied|percent|squared)"
    r"|(?:[\w']{1,20} ){1,3}(?:sum|product|difference|total|value|probability|average|mean|median"
    r"|area|volume|"
    r"perimeter|remainder|cost|price|profit|speed|distance|length|height|weight|age|number|amount|percentage|"
    r"width|depth|radius|diameter|mass|temperature|"
    r"root|population)\b(?! between [a-z])(?= of\b| in\b| that\b| when\b| per\b| for\b| between\b| ?\?))"
    r"|^[-\d\s.,+*/x×÷^()]{3,80}[=?\s]{0,4}$|多少|\bcu[aá]nt[oa]s?\b|\bcombien\b|\bwie ?viele?\b",
    re.I,
)
_YES_NO = re.compile(
    rf"{_CLAUSE}(?:is|are|was|were|am|do|does|did|can|could|will|would|should|has|have|had|may|might|must)"
    r"(?:n't)? ",
    re.I,
)
_REQUEST = re.compile(
    r"\b(?:you|someone|anyone) (?:(?:able|happen) to )?(?:please|tell|explain|give|list|write|show|help|know"
    r"|name|describe|find|summari|recomm|remember|recall|check|translate|calculate)",
    re.I,
)
_MAY_BE_REQUEST = re.compile(r"\b(?:you|someone|anyone|(?:i|we) (?:have|get|know|see))\b", re.I)
_CODE = re.compile(
    r"\b(?:write|implement|generate|create|fix|refactor|rewrite|convert|complete"
    r"|how (?:do|can|to|would|should)"
    r"|(?:what|which|give|show)(?: (?!do|will|would)\w{1,20}){0,3} "
    r"(?:code|command|function|query|regex|script))\b",
    re.I,
)
_EXPLAINS = re.compile(r"\A(?:please )?(?:explain|describe|tell|review|what|which|why|who)\b", re.I)
_WH = re.compile(r"\b(?:what|which|who|whom|whose|when|where|why|how)\b", re.I)
_OPENS_WITH_WH = re.compile(rf"{_CLAUSE}(?:\w{{2,4}} )?(?:what|which|who|whom|whose|where|why|how)\b", re.I)
_SECOND_PART = re.compile(r"\band,? (?:\w{2,4} )?(?:what|which|who|when|where|why|how)\b", re.I)
_OPEN_ENDED = re.compile(r"\b(?:why|how (?!many|much|long|old|far)|should|what (?:do|can) (?:i|we))", re.I)
_COUNTED = re.compile(
    r"\bhow many (?:more |fewer |less )?(\w+(?: (?!and\b)\w+)?(?:(?:, \w+){0,9},? and \w+)?)", re.I
)


@dataclass(frozen=True)
class Question:
    prompt: str
    focus: str
    """The sentence that asks, without the context and instructions around it."""
    wants: str
    """`choice`, `number`, `yes_no`, `fact` (a name or short phrase) or `text`."""
    options: dict[str, str]
    topic: frozenset[str]
    counted: frozenset[str]
    """What "how many" counts."""
    given: frozenset[Fraction | str]
    """The numbers in the problem, which a conclusion may repeat beside its answer."""
    mentions_json: bool
    asks_for_code: bool
    """So that the words around a block of code only explain it. With no question, they are taken to."""

    @property
    def asks_open_fact(self) -> bool:
        """A question that names the candidates cannot be subtracted from its answers, but this one can."""
        return self.wants == "fact" and not re.search(r" or | of these| among ", self.focus)

    @property
    def may_be_request(self) -> bool:
        """So that the yes in "Yes, it shipped" may be only courtesy."""
        return bool(_MAY_BE_REQUEST.search(self.focus))

    @property
    def given_text(self) -> set[str]:
        return {str(Quantity(value)) for value in self.given} if self.wants == "number" else set()


@functools.lru_cache(maxsize=64)
def analyse(prompt: str | None) -> Question:
    text = tidy(prompt or "")
    options, start, end = _options(text)
    problem = _problem(text[:start] + text[end:])
    parts = sentences(problem)
    asked = [part for part in parts if "?" in part]
    focus = (asked or [part for part in parts if _NUMBER.search(part)] or parts or [""])[-1][-600:]
    if options:
        wants = "choice"
    elif len(asked) > 1 or _SECOND_PART.search(focus) or (parts and _TASK.match(parts[0])):
        wants = "text"
    else:
        wants = _kind(focus, problem)
    counted = _COUNTED.search(focus)
    return Question(
        (prompt or "").strip(),
        focus,
        wants,
        options,
        topic(focus),
        topic(counted[1] if counted else ""),
        frozenset(quantity.value for quantity in quantities(problem)),
        "json" in text.lower(),
        not focus or bool(_CODE.search(focus) if asked else not _EXPLAINS.search(problem)),
    )


def _problem(text: str) -> str:
    """The part of a prompt that holds its question, in the layouts that RAG and few-shot prompts use."""
    if labels := list(_LABEL.finditer(text)):
        text = re.split(r"\n(?:Context|We have provided)", text[labels[-1].end() :])[0]
    paragraphs = text.split("\n\n")
    if _TASK.match(text):
        return text[:2000]
    last = max((i for i, paragraph in enumerate(paragraphs) if "?" in paragraph), default=0)
    return "\n\n".join(paragraphs[last:])[-4000:]


def _kind(focus: str, problem: str) -> str:
    if re.search(r"\b(?:yes or no|true or false|yes/no)\b", problem, re.I):
        return "yes_no"
    if (
        "?" in focus
        and _YES_NO.search(focus)
        and not (_OPENS_WITH_WH.search(focus) or _REQUEST.search(focus))
    ):
        return "text" if " or " in focus else "yes_no"
    if _NUMBER.search(focus) and not re.match(r"why|how (?:do|can|to|is|are)", focus, re.I):
        return "number"
    return "fact" if _WH.search(focus) and not _OPEN_ENDED.search(focus) else "text"


def _options(text: str) -> tuple[dict[str, str], int, int]:
    """The last run of options lettered from A, and where it lies."""
    run: list[re.Match[str]] = []
    found: list[re.Match[str]] = []
    for match in _OPTION.finditer(text):
        if match[1] in "Aa":
            run = [match]
        elif run and ord(match[1]) == ord(run[-1][1]) + 1 and match.start() - run[-1].end() < 1500:
            found = run = [*run, match]
    if not found:
        return {}, 0, 0
    end = len(text) if (line_end := text.find("\n", found[-1].end())) < 0 else line_end
    ends = [match.start() for match in found[1:]] + [end]
    options = {m[1].upper(): text[m.end() : stop].strip(" \n,;") for m, stop in zip(found, ends, strict=True)}
    before, after = text[: found[0].start()], text[end:]
    # Retrieved documents have lettered lists too, and so do questions in several parts.
    another_question = "?" in after and not re.search(
        r"\b(?:which|option|choice|letter|answer\?)", after, re.I
    )
    in_parts = sum(option.endswith("?") for option in options.values()) > 1
    initials = "\n" not in text[found[0].start() : end] and found[0][0][1] == "." and "?" not in before
    if another_question or in_parts or initials or len(after) > 600 or _TASK.match(text):
        return {}, 0, 0
    return options, found[0].start(), end
