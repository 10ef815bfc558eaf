"""Reading questions from CSV, JSON and JSON Lines, as people and spreadsheets save them."""

import csv
import io
import json
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from routing_core.errors import EvaluationError
from routing_core.evaluation import benchmarks
from routing_core.evaluation.rows import Row, to_row

Located = Iterator[tuple[str, Any]]
"""Records, each with where it is in the file."""

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_READ = {"id", "question", "answer", "answers", "choices", "options", "context", "samples"}


def read_rows(data: Any, limit: int | None = None) -> list[Row]:
    """`data` is a path, a benchmark's name, or dicts."""
    name = "the data"
    if isinstance(data, str | pathlib.PurePath):
        name, path = str(data), pathlib.Path(data).expanduser()
        hub = None if path.is_file() else benchmarks.from_hub(name)
        records = _in_file(path) if hub is None else _numbered(hub)
    else:
        records = _numbered(data)
    rows: list[Row] = []
    for where, record in records:
        try:
            if not isinstance(record, Mapping):
                raise EvaluationError(f"it is a {type(record).__name__}, not an object with a question")
            for plain in benchmarks.in_our_layout(_with_plain_keys(record.items())):
                rows.append(to_row(plain, len(rows) + 1))
                if len(rows) == limit:
                    return rows
        except EvaluationError as error:
            raise EvaluationError(f"In {name}, {where}: {error}.") from None
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise EvaluationError(f"In {name}, {where}: a field is missing or malformed: {error}") from None
    if not rows:
        raise EvaluationError(f"There are no questions in {name}.")
    return rows


def _key(name: Any) -> str:
    return str(name).strip().lower()


def _with_plain_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in pairs:
        if _key(name) in record and _key(name) in _READ:
            raise EvaluationError(f"it has two fields called {_key(name)!r}")
        record[_key(name)] = value
    return record


def _numbered(records: Iterable[Any]) -> Located:
    return ((f"item {number}", record) for number, record in enumerate(records, 1))


def _in_file(path: pathlib.Path) -> Located:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        names = ", ".join(benchmarks.HUB)
        raise EvaluationError(f"{path} is neither a file nor one of the benchmarks: {names}.") from None
    except OSError as error:
        raise EvaluationError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise EvaluationError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as JSON.") from None
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(?:\{\s*"|\[\s*\{)', text):
        return _in_json(text, path)
    return _in_table(text, path)


def _in_json(text: str, path: pathlib.Path) -> Located:
    """One array, one object around an array, or objects one after another."""
    decoder, space, position, line = json.JSONDecoder(), re.compile(r"\s*"), 0, 1
    while (gap := space.match(text, position)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise EvaluationError(
                f"In {path}, line {error.lineno}: it is not valid JSON: {error.msg}."
            ) from None
        if isinstance(value, dict) and not {"question", "conversation"} & set(map(_key, value)):
            lists = [item for item in value.values() if isinstance(item, list) and item]
            value = lists[0] if len(lists) == 1 and isinstance(lists[0][0], dict) else value
        yield from _numbered(value) if isinstance(value, list) else [(f"line {line}", value)]
        line += text.count("\n", gap.end(), position)


def _cells(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    # The csv module's own limit on a cell is less than a long context.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _in_table(text: str, path: pathlib.Path) -> Located:
    """The header is the first row that names both columns; whatever is above it is a title."""
    for separator in _SEPARATORS:
        for top, cells in zip(range(_HEADER_WITHIN), _cells(text, separator, strict=False), strict=False):
            header = [_key(cell) for cell in cells]
            if "question" in header and {"answer", "answers"} & set(header):
                return _under(header, top + 1, _cells(text, separator, strict=True), path)
    if benchmarks.is_mmlu_table([cells for cells in _cells(text, ",", strict=False) if any(cells)]):
        return _under(benchmarks.MMLU_COLUMNS, 0, _cells(text, ",", strict=True), path)
    opening = text.strip().partition("\n")[0][:80]
    raise EvaluationError(
        f"{path} has no header with 'question' and 'answer' columns. It begins {opening!r}."
    )


def _under(header: list[str], skip: int, table: Iterator[list[str]], path: pathlib.Path) -> Located:
    width, number = max(index for index, name in enumerate(header) if name) + 1, 0
    if twice := [name for name in _READ if header.count(name) > 1]:
        raise EvaluationError(f"{path} has two columns called {twice[0]!r}.")
    try:
        for number, cells in enumerate(table, 1):
            if number <= skip or not "".join(cells).strip() or [_key(cell) for cell in cells] == header:
                continue
            if "".join(cells[width:]).strip():
                raise EvaluationError(
                    f"In {path}, row {number}: it has more cells than the header. Put quotes around a cell "
                    "that holds the separator."
                )
            yield f"row {number}", dict(zip(header, [*cells, *[""] * width], strict=False))
    except csv.Error as error:
        raise EvaluationError(f"In {path}, row {number + 1}: a quote is out of place ({error}).") from None
