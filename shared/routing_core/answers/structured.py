"""Answers with a syntax of their own: JSON, tool calls and code."""

import ast
import json
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from routing_core.answers.answer import DECLINED, Answer
from routing_core.answers.refusals import disclaims, finds_no_answer
from routing_core.answers.words import NEGATIONS, words
from routing_core.sample import ToolCall

_FENCE = re.compile(r"^[ \t]{0,8}```|```(?=\w{1,12}\n|[ \t]{0,8}$)", re.MULTILINE)
_ACTION = re.compile(r"^Action: ?([^\s()]{1,200})", re.MULTILINE)
_LEAD_IN = re.compile(r"(?:\w{1,9}[!,.] )?(?:here|run|use|try|you can|check)\b[a-z' ]{0,60}:", re.I)
_PYTHON = re.compile(r"(?:async def|def|class|import|from \S{1,80} import) ")
_UNREADABLE = (ValueError, SyntaxError, RecursionError, MemoryError, ArithmeticError)


def canonical(value: Any) -> Hashable:
    """Equal for values that JSON means the same by. Python alone would take true for 1."""
    if isinstance(value, Mapping):
        return frozenset((name, canonical(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(canonical(item) for item in value)
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, float):
        return Decimal(repr(float(value)))
    if isinstance(value, set):
        return set, frozenset(value)
    return value if isinstance(value, Hashable) else repr(value)


def sets_json_apart(text: str) -> bool:
    """As opposed to having brackets in a sentence."""
    opens = re.match(r"(?:[^{\[]*(?:[:.!\n]|JSON is))?[ *`]*[{\[]", text)
    return bool(opens and re.search(r"[}\]][ .*`]*(?:\n|$|(?<= )[A-Z])", text))


def read_json(text: str, *, expected: bool) -> Answer | None:
    """A reply that is JSON or fences it, or, where JSON is `expected`, holds it anywhere."""
    blocks = _blocks(text)
    source = blocks[0] if len(blocks) == 1 else text
    start = re.search(r"[{\[]", source) if expected else re.match(r"\s*(?=[{\[])", source)
    if not start or len(blocks) > 1:
        return None
    try:
        source = source[start.start() :].strip()
        value, end = json.JSONDecoder(parse_float=Decimal).raw_decode(source)
        rest = source[end:]
        if rest and (not expected or "{" in rest or "[" in rest or re.fullmatch(r"\[\d+\]", source[:end])):
            return None
        shown = json.dumps(value, sort_keys=True, ensure_ascii=False, default=float)
        return DECLINED if _declines(value) else Answer("json", canonical(value), shown, _fields(value))
    except _UNREADABLE:
        return None


def read_tool_calls(calls: Sequence[ToolCall]) -> Answer:
    if len(calls) == 1 and _declines(calls[0].arguments):
        return DECLINED
    key = frozenset(Counter((call.name, canonical(call.arguments)) for call in calls).items())
    shown = sorted(
        f"{call.name}({json.dumps(call.arguments, sort_keys=True, ensure_ascii=False, default=str)})"
        for call in calls
    )
    single = _fields(calls[0].arguments).items() if len(calls) == 1 else ()
    return Answer("tool_calls", key, "; ".join(shown), {name: (calls[0].name, item) for name, item in single})


def written_tool_calls(text: str) -> tuple[ToolCall, ...]:
    """The calls in a ReAct agent's reply, which are text."""
    parts = _ACTION.split(text) if "\nAction Input:" in text else []
    calls = []
    for name, rest in zip(parts[1::2], parts[2::2], strict=True):
        given = rest.partition("Action Input:")[2]
        arguments = given.partition("\nObservation")[0].strip().strip("`")
        # The agent takes the first braces that it finds, however far on they are.
        arguments = arguments if "{" in arguments or "{" not in given else given
        try:
            calls.append(ToolCall(name.strip(), json.loads(arguments)))
        except _UNREADABLE:
            calls.append(ToolCall(name.strip(), arguments))
    return tuple(calls)


def _fields(value: Any) -> dict[str, Any]:
    return {str(name): canonical(item) for name, item in value.items()} if isinstance(value, Mapping) else {}


def _declines(value: Any) -> bool:
    answer = value.get("answer") if isinstance(value, Mapping) else None
    return isinstance(answer, str) and (disclaims(answer) or finds_no_answer(answer))


def around_code(text: str) -> str:
    """The words outside a reply's blocks, if it has any, but for those that only lead in to one."""
    parts = _FENCE.split(text)
    said = [part.strip() for part in parts[::2] if not _LEAD_IN.fullmatch(part.strip())]
    return "\n".join(filter(None, said)) if len(parts) > 1 else ""


def read_code(text: str, *, expected: bool, prose: str = "") -> Answer | None:
    """`prose` is what else must agree."""
    blocks = _blocks(text)
    if not blocks and not (expected or _PYTHON.match(text) or text.startswith(("{", "[{", "<"))):
        return None
    # "Never run this:" and "Run this:" introduce the same block.
    warns = bool(blocks and NEGATIONS & set(words(text[: text.find("```")][-200:])))
    blocks = blocks or [text]
    shown = "\n\n".join(part.strip("\n") for part in (*blocks, prose) if part)
    return Answer("code", ((warns, *map(_normal_code, blocks)), prose), shown)


def _blocks(text: str) -> list[str]:
    return [re.sub(r"\A[\w+#-]{0,20}\n", "", block) for block in _FENCE.split(text)[1::2]]


def _may_not_be_python(line: ast.stmt) -> bool:
    """Shell and YAML can parse as Python, where `rm -r a` would equal `rm -ra`, and `v: 3.10` `v: 3.1`."""
    if isinstance(line, ast.AnnAssign):
        return line.value is None
    return isinstance(line, ast.Expr) and not isinstance(line.value, ast.Call)


def _normal_code(code: str) -> str:
    """Python without its comments, docstrings and layout; other languages without trailing space."""
    try:
        tree = ast.parse(code)
        if not all(map(_may_not_be_python, tree.body)):
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Module):
                    node.body = node.body[ast.get_docstring(node) is not None :]
            return ast.dump(tree)
    except _UNREADABLE:
        pass
    return "\n".join(line.rstrip() for line in code.splitlines() if line.strip())
