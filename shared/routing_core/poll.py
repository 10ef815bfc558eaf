"""Counting the paths of one question as they come in. Every source of paths reports to a Poll."""

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass
from typing import Any

from routing_core.answers.agreement import Agreement
from routing_core.answers.answer import DECLINED, Answer
from routing_core.answers.question import analyse
from routing_core.answers.reading import read
from routing_core.answers.structured import written_tool_calls
from routing_core.entailment import judge_for
from routing_core.gate import TOLERANCE, apply_thresholds, required_share
from routing_core.options import PathOptions
from routing_core.sample import Sample
from routing_core.selection import candidates_of, select
from routing_core.verdict import Path, Usage, Verdict, level_of

_CLEAR_LEAD = 3
"""Adaptive sampling stops when one answer is this many votes ahead."""


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    samples: list[Sample]

    @property
    def chosen(self) -> Sample:
        return Sample() if self.verdict.selected is None else self.samples[self.verdict.selected]


class Poll:
    """`majority` makes a strict majority the threshold where the options set none."""

    def __init__(
        self,
        options: PathOptions,
        question: str | None,
        method: str,
        settings: dict[str, Any],
        *,
        majority: bool = False,
    ) -> None:
        self.options = options
        self.samples: list[Sample] = []
        self._method, self._majority = method, majority
        self._question = analyse(question)
        self._agreement = Agreement(self._question, judge_for(options.entailer))
        self._answers: dict[int, Answer | None] = {}
        self._pending: set[int] = set()
        kind = options.answer if isinstance(options.answer, str) else "custom"
        self._settings = {"k": options.k, "answer": kind, "select": options.select, **settings}
        self._settings |= {"early_stop": options.early_stop, "adaptive": options.adaptive}
        if options.calibrator:
            options.calibrator.check_settings(self._settings)

    def next_paths(self) -> range:
        """The indices of the paths to start now; none once the poll is over."""
        asked, count = len(self.samples), self.options.k
        if self.options.adaptive and not self._pending:
            votes, lead = self._standing()
            clear = lead >= _CLEAR_LEAD and self._enough(votes, asked)
            count = (
                0 if clear or self._decided(self.options.k - asked) else max(_CLEAR_LEAD - max(lead, 0), 1)
            )
        started = range(asked, asked if self._pending else min(asked + count, self.options.k))
        self.samples += [Sample(finish_reason="cancelled") for _ in started]
        self._pending |= set(started)
        return started

    def add(self, index: int, sample: Sample) -> None:
        self.samples[index] = sample
        if sample.finish_reason != "cancelled":
            self._pending.discard(index)

    def expire(self) -> None:
        """The paths that are still running have run out of time."""
        error = TimeoutError(f"The model did not answer within timeout={self.options.timeout} seconds.")
        for index in list(self._pending):
            self.add(index, dataclasses.replace(self.samples[index], finish_reason="error", error=error))

    def settled(self) -> bool:
        """Whether early stopping ends the paths that are still running."""
        unheard = len(self._pending) + self.options.k - len(self.samples)
        return self.options.early_stop and bool(self._pending) and self._decided(unheard)

    def _decided(self, unheard: int) -> bool:
        votes, lead = self._standing()
        if not self._enough(votes + unheard, self.options.k):
            return True
        return lead > unheard and self._enough(votes, self.options.k)

    def _enough(self, votes: int, k: int) -> bool:
        return votes / k >= required_share(self.options, k, majority=self._majority) - TOLERANCE

    def _standing(self) -> tuple[int, int]:
        """The leader's votes, and its lead over the next group or the refusals."""
        answers, groups = self._count()
        first, second, *_ = [*map(len, groups), 0, 0]
        return first, first - max(second, answers.count(DECLINED))

    def _count(self) -> tuple[list[Answer | None], list[list[int]]]:
        for index, sample in enumerate(self.samples):
            if index not in self._answers and index not in self._pending:
                self._answers[index] = read(sample, self._question, self.options.answer)
        answers = [self._answers.get(index) for index in range(len(self.samples))]
        return answers, self._agreement.groups(answers)

    def close(self, **diagnostics: Any) -> Outcome:
        tallied = self.tally().model_copy(update=diagnostics)
        return Outcome(apply_thresholds(tallied, self.options, majority=self._majority), self.samples)

    def tally(self) -> Verdict:
        """The verdict before any threshold. If every path failed, the first one's error is raised."""
        samples, k = self.samples, len(self.samples)
        heard = [sample for sample in samples if sample.finish_reason != "cancelled"]
        if heard and heard[0].error and all(sample.error for sample in heard):
            raise heard[0].error
        answers, groups = self._count()
        sizes = [*map(len, groups), 0, 0]
        group_of = {index: rank for rank, group in enumerate(groups) for index in group}
        paths = [_path(sample, answers[index], group_of.get(index)) for index, sample in enumerate(samples)]
        usable, leaders = candidates_of(paths)
        selected, scores = select(samples, usable, leaders, self.options) if usable else (None, {})
        for index, score in scores.items():
            paths[index] = paths[index].model_copy(update={"score": score})

        backers = groups[group_of[selected]] if selected in group_of else []
        rival = max([answers.count(DECLINED), *(len(group) for group in groups if group is not backers)])
        answer = answers[selected] if selected in group_of else None
        logprobs = [value for index in backers if (value := samples[index].logprob) is not None]
        lengths = [math.log1p(len(samples[index].as_text().split())) for index in backers]
        tokens_in, tokens_out = sum(s.input_tokens for s in samples), sum(s.output_tokens for s in samples)
        return Verdict(
            text="" if selected is None else samples[selected].text,
            answer=answer.shown if answer else None,
            selected=selected,
            votes=sizes[0],
            k=k,
            level=level_of(sizes[0], sizes[1], k),
            confidence=len(backers) / k,
            agreement=len(backers) / k,
            margin=(len(backers) - rival) / k,
            paths=tuple(paths),
            paths_run=len(heard),
            distinct=len({text for sample in samples if (text := sample.as_text()).strip()}),
            method=self._method,
            settings=self._settings,
            usage=Usage(
                input_tokens=tokens_in, output_tokens=tokens_out, total_tokens=tokens_in + tokens_out
            ),
            fields={
                name: sum(1 for other in answers if other and other.fields.get(name, DECLINED) == value) / k
                for name, value in (answer.fields if answer else {}).items()
            },
            logprob=statistics.fmean(logprobs) if logprobs else None,
            length=statistics.fmean(lengths) if lengths else None,
            copied=answer is not None and answer.shown in self._question.given_text,
        )


def _path(sample: Sample, answer: Answer | None, group: int | None) -> Path:
    made = sample.tool_calls or written_tool_calls(sample.text)
    calls = [{"name": call.name, "arguments": call.arguments} for call in made]
    return Path(
        text=sample.text,
        answer=answer.shown if answer and group is not None else None,
        finish_reason="refusal" if answer is DECLINED else sample.finish_reason,
        group=group,
        tool_calls=tuple(json.loads(json.dumps(calls, default=str))),
        logprob=sample.logprob,
    )
