"""Maths expressions, compared by their values at a few points.

Symbolic simplification can run for ever, and the usual guard, a signal, works only on the main thread.
"""

import functools
import random
import re
import threading
from collections.abc import Hashable
from typing import Any

from routing_core.answers.answer import Answer

_FUNCTIONS = "sqrt|sin|cos|tan|ln|log|exp|pi"
_COMMAND = re.compile(
    rf"\\(?:[dt]?frac|cdot|times|div|infty|leq?|geq?|neq?|pm|cup|theta|alpha|beta)|\\?(?:{_FUNCTIONS})"
)
_SYMBOLS = {"π": r"\pi ", "×": "*", "·": "*", "÷": "/", "≤": r"\le ", "≥": r"\ge ", "√": "sqrt", "**": "^"}
_SYMBOLS |= {"<=": r"\le ", ">=": r"\ge "}
_DRESSING = re.compile(r"\\left|\\right|\\[()\[\],;!]|[$`]")
_LONGEST = 160
_DIGITS = 60
# The generated parser keeps shared state.
_parser_lock = threading.Lock()


def read_maths(span: str, *, expected: bool = False) -> Answer | None:
    text = _DRESSING.sub("", span).strip().rstrip(".").strip("* ")
    for symbol, latex in _SYMBOLS.items():
        text = text.replace(symbol, latex)
    rest = _COMMAND.sub("+", text)
    if not text or len(text) > _LONGEST or not re.fullmatch(r"[a-zA-Z\d\s+*/^=<>(){}\[\]|.,!_\\-]+", rest):
        return None
    # Words, dates, ranges and hyphenated names are not sums.
    has_operator = re.search(r"[+*/^=<>\[]|\d[a-z]\b|\b[a-z] ?- ?\w\b|\d ?- ?[a-z]\b", rest)
    is_prose = re.search(r"[a-zA-Z]{3}|[a-zA-Z]{2} \w|\w [a-zA-Z]{2}|\d/\d+/\d", rest)
    if is_prose or not (has_operator or expected):
        return None
    return Answer("math", "".join(text.split()), text)


def same_value(first: str, second: str) -> bool:
    ours = _values(first)
    return ours is not None and ours == _values(second)


@functools.lru_cache(maxsize=1024)
def _values(text: str) -> Hashable:
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

    text = re.sub(r"sqrt ?(?:\(([^()]*)\)|(\d+|[a-z]))", r"sqrt{\1\2}", text)
    text = re.sub(r"\^(?:\(([^()]*)\)|(-?\d+))", r"^{\1\2}", re.sub(rf"(?<!\\)({_FUNCTIONS})", r"\\\1", text))
    if len(re.findall(r"[({\[]", text)) > 16:
        return None  # The parser's time doubles with each level of brackets.
    try:
        with _parser_lock:
            parsed = latex2sympy(text, conversion_config=ConversionConfig(lowercase_symbols=False))
        return _fingerprint(parsed)
    except Exception:  # The parser raises the base class. What it cannot read agrees only when identical.
        return None


def _fingerprint(node: Any) -> Hashable:
    import sympy

    if isinstance(node, sympy.Expr) and node.is_infinite is not True:
        return tuple(
            tuple(str(sympy.N(part, 30, chop=1e-45)) for part in _evaluate(node, point).as_real_imag())
            for point in range(4)
        )
    if not node.args:
        return str(node)
    parts = [_fingerprint(part) for part in node.args]
    return type(node).__name__, frozenset(parts) if isinstance(node, sympy.FiniteSet | sympy.Eq) else tuple(
        parts
    )


def _evaluate(node: Any, point: int) -> Any:
    import sympy

    if node.is_Symbol:
        # Both signs and a wide range, so that |x| is not x.
        size = random.Random(f"{node.name}{point}").uniform(0.2, 2) * (1, -1, 9, -9)[point]
        return sympy.Float(size, _DIGITS)
    if not node.args:
        return sympy.Float(str(node), _DIGITS) if node.is_Float else node.evalf(_DIGITS)
    arguments = [_evaluate(argument, point) for argument in node.args]
    if not (node.is_Add or node.is_Mul) and abs(arguments[-1]) > 10_000:
        raise OverflowError
    if node.is_Pow and node.exp.is_Integer:
        arguments[-1] = node.exp
    value = node.func(*arguments).evalf(_DIGITS)
    # Beyond this range the digits kept could hide a difference.
    if not value.is_finite or abs(value) > 1e28 or (not node.is_Add and 0 < abs(value) < 1e-28):
        raise OverflowError
    return value
