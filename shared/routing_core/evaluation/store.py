"""A run's folder. Users keep these, so a change of fields needs a migration."""

import json
import pathlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, ValidationError

from routing_core.errors import EvaluationError
from routing_core.evaluation.grading import Grade
from routing_core.evaluation.picks import Picks
from routing_core.storing import differences, write_whole
from routing_core.verdict import Verdict

MAIN = "main"
"""The arm that every selector and threshold is compared on."""
_OURS = ("rows.jsonl", "report.json", "report.html")


class Manifest(BaseModel):
    version: Literal[1]
    settings: dict[str, Any]


class Record(BaseModel):
    """One question under one arm: the main settings, or a variation of them."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    version: Literal[1] = 1
    index: int
    arm: str
    id: str
    digest: str
    """Of the question as it was read, to notice a file that has changed."""
    prompt: str
    answers: tuple[str, ...]
    verdict: Verdict | None = None
    """With no threshold applied. None if the row failed."""
    error: str | None = None
    grades: list[Grade] = []
    picks: Picks = {}
    similarity: list[float] | None = None

    def grade(self, index: int | None) -> Grade:
        return Grade(right=False) if index is None or index >= len(self.grades) else self.grades[index]

    @property
    def right(self) -> bool:
        return bool(self.verdict and self.grade(self.verdict.selected).right)


def read_records(folder: pathlib.Path) -> tuple[Manifest, list[Record]]:
    """A last line with no end was cut off by a kill, and its row is not done."""
    path, where = folder / "run.json", ""
    try:
        manifest = Manifest.model_validate_json(path.read_text(encoding="utf-8-sig"))
        path, records = folder / "rows.jsonl", []
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                where = f", line {number},"
                try:
                    records += [Record.model_validate_json(line)] if line.strip() else []
                except ValidationError:
                    if line.endswith(b"\n"):
                        raise
    except OSError as error:
        raise EvaluationError(f"{folder} holds no evaluation run: {path.name}: {error.strerror}.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
        raise EvaluationError(f"{path}{where} is not in version 1 of the format: {cause}.") from None
    except UnicodeDecodeError:
        raise EvaluationError(f"{path} is not UTF-8 text.") from None
    return manifest, records


class Store:
    """Open for one process at a time. Rows that failed are dropped when they are tried again."""

    def __init__(self, folder: pathlib.Path, settings: dict[str, Any]) -> None:
        self.folder, self._settings = folder, json.loads(json.dumps(settings))
        self.records: dict[tuple[str, int], Record] = {}
        self._lock = FileLock(folder / ".lock", timeout=0)

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise EvaluationError(f"Another evaluation is running in {self.folder}.") from None
        except OSError as error:
            raise EvaluationError(f"Cannot write to {self.folder}: {error.strerror}.") from None
        try:
            self._open()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lock.release()

    def _open(self) -> None:
        if (self.folder / "run.json").exists():
            manifest, records = read_records(self.folder)
            self.records = {(record.arm, record.index): record for record in records}
            if any(record.verdict for record in records):
                self.require_same(manifest.settings, self._settings)
        elif taken := [
            name for name in _OURS if (path := self.folder / name).exists() and path.stat().st_size
        ]:
            raise EvaluationError(
                f"{self.folder} has a {taken[0]} that is not from a run. Choose another folder."
            )
        (self.folder / "rows.jsonl").touch()
        write_whole(
            self.folder / "run.json", [Manifest(version=1, settings=self._settings).model_dump_json(indent=2)]
        )

    def require_same(self, stored: dict[str, Any], given: dict[str, Any]) -> None:
        if how := differences(stored, given, {**stored, **given}):
            raise EvaluationError(f"The run in {self.folder} has {how}. Choose another folder.")

    def start(self, wanted: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
        """Those of `wanted` that are still to do."""
        owed = [key for key in wanted if key not in self.records or self.records[key].verdict is None]
        for key in owed:
            self.records.pop(key, None)
        if owed:
            write_whole(self.folder / "rows.jsonl", map(_line, self.records.values()))
        return owed

    def add(self, records: list[Record]) -> None:
        with (self.folder / "rows.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(map(_line, records))
        self.records |= {(record.arm, record.index): record for record in records}


def _line(record: Record) -> str:
    return record.model_dump_json() + "\n"
