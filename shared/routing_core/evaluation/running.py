"""Putting each question to a model once, and saving what comes back."""

import asyncio
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from routing_core.calibration import Calibrator
from routing_core.embedding import DEFAULT_EMBEDDER, embed
from routing_core.errors import CalibrationError, EvaluationError, ModelLoadError, PromptError
from routing_core.evaluation import page
from routing_core.evaluation.files import read_rows
from routing_core.evaluation.grading import Grade, grade, judging_prompt
from routing_core.evaluation.picks import pick, spoken
from routing_core.evaluation.report import NOISE, PLAIN, REASONING, Report, summarise
from routing_core.evaluation.rows import Row
from routing_core.evaluation.store import MAIN, Record, Store, read_records
from routing_core.evaluation.subjects import Subject, named, options_of, settings_of
from routing_core.gate import no_sources_verdict
from routing_core.options import NO_THRESHOLD, DecisionOptions, EvalOptions, LocalOptions
from routing_core.replies import vote
from routing_core.storing import write_whole
from routing_core.verdict import Verdict

Progress = Callable[[int, int], None]
"""Called with the number of rows done, and in all."""

_STEP_BY_STEP = "Work through this one step at a time, and end with your final answer."
_GIVE_UP_AFTER = 8
_REPLAYED_TOGETHER = 256


def evaluate(data: Any, model: Any = None, *, out: str | os.PathLike[str], **options: Any) -> Report:
    """See `aevaluate`, which is the one to call where an event loop is running, as in a notebook."""
    return asyncio.run(aevaluate(data, model, out=out, **options))


async def aevaluate(
    data: Any,
    model: Any = None,
    *,
    out: str | os.PathLike[str],
    judge: Any = None,
    progress: Progress = lambda done, total: None,
    **options: Any,
) -> Report:
    """Evaluate `model`, or with none replay each row's `samples`. A run in `out` is carried on.

    `options` are the fields of EvalOptions and, for a replay, `k` and those of `vote`.
    """
    plan = EvalOptions(**EvalOptions.take_from(options))
    run = _Run(read_rows(data, plan.limit), model, judge, plan, options)
    with Store(pathlib.Path(out).expanduser(), run.settings) as store:
        await run.complete(store, progress)
        arms = {arm: [store.records[arm, index] for index in range(len(run.rows))] for arm in run.arms}
        report = summarise(arms, run.settings)
        write_whole(store.folder / "report.json", [report.model_dump_json(indent=2)])
        write_whole(store.folder / "report.html", [page.render(report)])
    return report


def calibrate(folder: str | os.PathLike[str], max_error: float = 0.05, delta: float = 0.1) -> Calibrator:
    """Fit a calibrator on a run. Rows that failed count against its coverage."""
    _, records = read_records(pathlib.Path(folder).expanduser())
    rows = sorted((record for record in records if record.arm == MAIN), key=lambda record: record.index)
    if not any(record.verdict for record in rows):
        raise CalibrationError(f"The run in {folder} has no finished rows.")
    verdicts = [record.verdict or no_sources_verdict() for record in rows]
    return Calibrator.fit(verdicts, [record.right for record in rows], max_error, delta)


class _Run:
    def __init__(
        self, rows: list[Row], model: Any, judge: Any, plan: EvalOptions, given: dict[str, Any]
    ) -> None:
        self.rows, self._model, self._judge, self._plan = rows, model, judge, plan
        for name, subject in (("model", model), ("judge", judge)):
            if subject is not None and not isinstance(subject, Subject):
                raise EvaluationError(
                    f"{name} is a {type(subject).__name__}. Wrap it in one of our model classes."
                )
        if judge is None and any(row.rubric for row in rows):
            raise EvaluationError("These questions are graded by rubric, which needs a judge model.")
        if model is None:
            if lacking := next((row for row in rows if not row.samples), None):
                raise EvaluationError(f"Question {lacking.id} has no samples to replay. Name a model to ask.")
            self._k = given.pop("k", None)
            if self._k is not None and not 1 <= self._k <= min(len(row.samples) for row in rows):
                raise EvaluationError(
                    f"k={self._k} must be from 1 to the number of samples that each row has."
                )
            self._decision = DecisionOptions(**given)
            self.settings = {"model": None, "k": self._k}
            self.settings |= {n: named(getattr(self._decision, n)) for n in ("answer", "select", "entailer")}
        elif given:
            raise EvaluationError(f"Set {', '.join(given)} on the model, not on the evaluation.")
        else:
            self._decision, self.settings = options_of(model), settings_of(model)
        self._embeds = self._decision.select != "vote"
        self.settings["embedder"] = (
            named(self._decision.embedder or DEFAULT_EMBEDDER) if self._embeds else None
        )
        self.settings |= {"instruction": plan.instruction, "judge": judge and judge.model_name}
        self.arms = self._arms()

    def _arms(self) -> dict[str, dict[str, Any]]:
        """Each arm's changes to the model's options."""
        plan, options = self._plan, self._decision
        is_local = isinstance(options, LocalOptions)
        if (plan.plain or plan.noise_scales) and not getattr(options, "latent_steps", 0):
            raise EvaluationError("plain and noise_scales need a model that runs NoisyCoconut.")
        arms: dict[str, dict[str, Any]] = {MAIN: {}}
        if self._model and plan.chain_of_thought:
            arms[REASONING] = {"k": 1, **({"latent_steps": 0} if is_local else {})}
        arms |= {PLAIN: {"latent_steps": 0}} if plan.plain else {}
        arms |= {f"{NOISE}{scale:g}": {"noise_scale": scale} for scale in plan.noise_scales}
        for changes in arms.values() if is_local else ():
            options.as_options(LocalOptions, **changes)
        return arms

    async def complete(self, store: Store, progress: Progress) -> None:
        for (_, index), record in store.records.items():
            if record.verdict and index < len(self.rows) and record.digest != self.rows[index].digest:
                raise EvaluationError(
                    f"Question {index + 1} is not the one that the run in {store.folder} asked. "
                    "Choose another folder."
                )
        total = len(self.rows) * len(self.arms)
        owed = store.start((arm, index) for index in range(len(self.rows)) for arm in self.arms)
        done, together = total - len(owed), 1 if self._model or self._judge else _REPLAYED_TOGETHER
        batches = (owed[start : start + together] for start in range(0, len(owed), together))
        known = {record.arm: record.verdict.settings for record in store.records.values() if record.verdict}
        failures: list[Exception] = []
        progress(done, total)

        async def work() -> None:
            nonlocal done
            for batch in batches:
                records = [await self._record(arm, index, failures) for arm, index in batch]
                for record in records:
                    if record.verdict:
                        settings = known.setdefault(record.arm, record.verdict.settings)
                        # A wrapped model's own settings show only in its verdicts.
                        store.require_same(settings, record.verdict.settings if self._model else settings)
                store.add(await asyncio.to_thread(self._with_picks, records))
                progress(done := done + len(records), total)
                if len(failures) >= min(_GIVE_UP_AFTER, total) and not known:
                    raise EvaluationError(
                        f"Every question has failed so far: {_cause(failures[0])}"
                    ) from failures[0]

        workers = [asyncio.create_task(work()) for _ in range(self._plan.concurrency if together == 1 else 1)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    async def _record(self, arm: str, index: int, failures: list[Exception]) -> Record:
        row = self.rows[index]
        instruction = f"{self._plan.instruction} {_STEP_BY_STEP * (arm == REASONING)}".strip()
        record = Record(
            index=index,
            arm=arm,
            id=row.id,
            digest=row.digest,
            prompt=row.prompt(instruction),
            answers=row.answers,
        )
        try:
            verdict = await self._verdict(
                row, instruction, {"seed": (self._decision.seed or 0) + index, **self.arms[arm]}
            )
            record.grades, record.verdict = await self._grades(row, verdict), verdict
        except (ModelLoadError, EvaluationError, PermissionError):
            raise
        except Exception as error:
            record.error = _cause(error)
            failures += [] if isinstance(error, PromptError) else [error]
        return record

    async def _verdict(self, row: Row, instruction: str, changes: dict[str, Any]) -> Verdict:
        if self._model:
            verdict: Verdict = await self._model.averdict(
                row.messages(instruction), **changes, **NO_THRESHOLD
            )
            return verdict
        reading: dict[str, Any] = {"answer": self._decision.answer, "entailer": self._decision.entailer}
        return vote(row.samples[: self._k], row.prompt(instruction), **reading, **NO_THRESHOLD)

    async def _grades(self, row: Row, verdict: Verdict) -> list[Grade]:
        if not row.rubric:
            return [grade(row, path) for path in verdict.paths]
        passes = {}
        for text in {path.text for path in verdict.paths if path.finish_reason in ("stop", "refusal")}:
            ruling = await self._judge.averdict(
                judging_prompt(row, text), answer="yes_no", seed=0, **NO_THRESHOLD
            )
            passes[text] = ruling.answer in row.answers
        return [Grade(right=passes.get(path.text, False)) for path in verdict.paths]

    def _with_picks(self, records: Sequence[Record]) -> list[Record]:
        compared = [(record, record.verdict) for record in records if record.verdict and record.arm == MAIN]
        texts = list({text: None for _, verdict in compared for text in spoken(verdict).values()})
        vectors = None
        if self._embeds:
            vectors = dict(zip(texts, embed(texts, self._decision.embedder), strict=True)) if texts else {}
        for record, verdict in compared:
            record.picks, record.similarity = pick(verdict, vectors)
        return list(records)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]
