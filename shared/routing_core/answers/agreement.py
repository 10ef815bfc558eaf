"""Sorting answers into groups that agree."""

from collections.abc import Sequence

from routing_core.answers.answer import DECLINED, Answer
from routing_core.answers.choices import same_verdict
from routing_core.answers.maths import same_value
from routing_core.answers.numbers import is_plain, same_numbers
from routing_core.answers.prose import same_meaning
from routing_core.answers.question import Question
from routing_core.entailment import Judge


class Agreement:
    """Compares the answers to one question, each pair at most once."""

    def __init__(self, question: Question, judge: Judge) -> None:
        self._question, self._judge = question, judge
        self._known: dict[frozenset[Answer], bool] = {}

    def groups(self, answers: Sequence[Answer | None]) -> list[list[int]]:
        """The indices in each group, largest group first, then earliest.

        Every member agrees with every other, so a vague answer cannot bridge two that conflict.
        """
        equal: dict[Answer, list[int]] = {}
        for index, answer in enumerate(answers):
            if answer is not None and answer is not DECLINED:
                equal.setdefault(answer, []).append(index)
        groups: list[list[Answer]] = []
        for answer in sorted(equal, key=lambda answer: -len(equal[answer])):
            home = next((group for group in groups if all(self._agree(answer, m) for m in group)), None)
            if home is None:
                groups.append([answer])
            else:
                home.append(answer)
        indices = [sorted(index for answer in group for index in equal[answer]) for group in groups]
        return sorted(indices, key=lambda group: (-len(group), group[0]))

    def _agree(self, first: Answer, second: Answer) -> bool:
        pair = frozenset((first, second))
        if pair not in self._known:
            self._known[pair] = self._compare(first, second)
        return self._known[pair]

    def _compare(self, first: Answer, second: Answer) -> bool:
        kinds = {first.kind, second.kind}
        if kinds == {"number"}:
            return same_numbers(first, second, self._question)
        if kinds == {"yes_no"}:
            return same_verdict(first, second, self._judge)
        if kinds == {"code"}:
            assert isinstance(first.key, tuple)
            assert isinstance(second.key, tuple)
            (ours, our_words), (theirs, their_words) = first.key, second.key
            return ours == theirs and same_meaning(our_words, their_words, self._question, self._judge)
        if kinds in ({"math"}, {"math", "number"}):
            return same_value(first.shown, second.shown)
        plain = all(
            answer.kind == "text" or (answer.kind == "number" and is_plain(answer))
            for answer in (first, second)
        )
        if kinds == {"text"} or (plain and self._question.asks_open_fact):
            return same_meaning(first.shown, second.shown, self._question, self._judge)
        return False
