"""Finding where a reply stops thinking and states its answer."""

import re
from dataclasses import dataclass

_OPENS = re.compile(
    r"<(?:think|thinking|thought|reasoning|scratchpad)>|\[THINK\]|<\|channel\|>analysis", re.I
)
_CLOSES = re.compile(
    r"</(?:think|thinking|thought|reasoning|scratchpad)>|\[/THINK\]|<\|channel\|>final<\|message\|>", re.I
)
_CUE = re.compile(
    r"(?P<label>(?:^[ \t#*_>-]{0,8}(?:(?:the|my|correct|short) ){0,2}|\bfinal "
    r"|(?<=[.!] ))answer[*_ ]{0,3}(?::|=|$)"
    r"|\bfinal answer is\b:?|\banswer\((?=[\"'])|<answer>|答案[是为]?:?|^####(?=[^\n]*\Z))"
    r"|\b(?:answer|(?:correct|best|right) (?:option|choice))"
    r"(?: to (?:the|this|your) (?:question|problem))? (?:is|would be|must be|should be)\b:?"
    r"|\b(?:la respuesta es|la réponse est|die antwort (?:ist|lautet))\b:?",
    re.I | re.MULTILINE,
)
_CORRECTION = re.compile(
    r"\b(?:wait[,.!-]|actually,|no, actually|correction:|I meant?\b|on second thought|"
    r"(?:I made a|my) mistake|that(?:'s| is| was) (?:wrong|incorrect))",
    re.I,
)
_TURN_MARKS = re.compile(r"\A(?:\s|<\|\w{1,30}\|>|\[/INST\]|assistant\b:?|AI:){1,30}", re.I)
# A reply can start with a shorter prompt by chance.
_SHORTEST_ECHO = 12
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")


@dataclass(frozen=True)
class Statement:
    text: str
    """From the last cue to the end of the reply."""
    labelled: bool
    """Set apart as the answer, where "the answer is" may be only a turn of phrase."""


def without_echo(text: str, prompt: str) -> str:
    """Some backends return the prompt, bare or in its chat template, before the reply."""
    before, found, after = text.partition(prompt) if len(prompt) >= _SHORTEST_ECHO else ("", "", "")
    if not found or (before.strip() and not re.search(r"<\|\w|\[INST\]|(?:Human|User): $", before)):
        return text
    return _TURN_MARKS.sub("", after)


def without_reasoning(text: str) -> str:
    """The text outside reasoning blocks. A template may open the block, and a limit may leave it open."""
    *closed, last = _CLOSES.split(text)
    before = [opened[0] for part in closed if len(opened := _OPENS.split(part, maxsplit=1)) > 1]
    return "".join([*before, _OPENS.split(last, maxsplit=1)[0]]).strip()


def after_corrections(text: str) -> str:
    """What stands once a reply has taken back its earlier words."""
    start = max((match.end() for match in _CORRECTION.finditer(text)), default=0)
    return text[start:].lstrip(" ,.:")


def final_statement(text: str) -> Statement | None:
    cue = None
    for match in _CUE.finditer(text):
        # A passing "this answer is reasonable" does not displace a labelled answer.
        passing = not match["label"] and re.match(r" [a-z]{4}", text[match.end() : match.end() + 5])
        cue = cue if cue and passing else match
    if cue and re.search(r"\) (?:or|and) $", text[max(cue.start() - 6, 0) : cue.start()]):
        return Statement("or", labelled=False)  # Answer("A") or Answer("D") picks neither.
    rest = text[cue.end() :] if cue else text
    if boxes := _boxes(rest) or ([] if cue and cue["label"] else _boxes(text)):
        return Statement(", ".join(boxes), labelled=True)
    if cue is None:
        return None
    rest = rest.partition("</answer>")[0].lstrip(" \n:")
    if text[text.rfind("\n", 0, cue.start()) + 1 : cue.end()].count("**") % 2:
        rest = rest.replace("**", "", 1).lstrip(" \n:")
    return Statement(rest, labelled=bool(cue["label"]) or cue.start() < 10) if rest else None


def _boxes(text: str) -> list[str]:
    """Every distinct boxed value, since an answer in several parts has a box for each."""
    found: dict[str, None] = {}
    end = 0
    for box in _BOX.finditer(text):
        if box.start() < end:
            continue
        depth, end = 1, box.end() + 400
        for index, character in enumerate(text[box.end() : end], box.end()):
            depth += (character == "{") - (character == "}")
            if depth == 0:
                found[text[box.end() : index].strip()], end = None, index
                break
    return [box for box in found if box]
