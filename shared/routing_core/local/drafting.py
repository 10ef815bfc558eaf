"""Guessing a path's next tokens from the prompt and from what all the paths have written.

A CPU step waits on memory, so a few more rows cost little. A guess is kept only if the path then samples
that very token, so it changes no reply.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

_CONTEXT = 3
# Below this chance of being kept, a row costs more than it saves once many requests share the pass.
_LEAST_CHANCE = 0.4
# The weight of a continuation not yet seen, after one token of context. It is less after more.
_UNSEEN = 1.8


class Drafter:
    def __init__(self, prompt: Sequence[int]) -> None:
        self._followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        for end in range(2, len(prompt) + 1):
            self.learn(prompt[max(end - _CONTEXT - 1, 0) : end])

    def learn(self, tokens: Sequence[int]) -> None:
        """Note what the last token followed."""
        *context, token = tokens[-_CONTEXT - 1 :]
        for start in range(len(context)):
            self._followers[tuple(context[start:])][token] += 1

    def drafts(self, paths: Sequence[Sequence[int]], spare: int) -> list[list[int]]:
        """A run of guesses for each path: the `spare` in all that are likeliest to be kept."""
        drafts: list[list[int]] = [[] for _ in paths]
        queue = [self._guess(row, path, 1.0) for row, path in enumerate(paths)]
        heapq.heapify(queue)
        for _ in range(spare):
            against, row, token = heapq.heappop(queue)
            if -against < _LEAST_CHANCE:
                break
            drafts[row].append(token)
            heapq.heappush(queue, self._guess(row, [*paths[row][-_CONTEXT:], *drafts[row]], -against))
        return drafts

    def _guess(self, row: int, tokens: Sequence[int], reached: float) -> tuple[float, int, int]:
        """The chance is negated, for the heap."""
        for length in range(min(_CONTEXT, len(tokens)), 0, -1):
            if followers := self._followers.get(tuple(tokens[-length:])):
                [(token, count)] = followers.most_common(1)
                return -reached * count / (followers.total() + _UNSEEN / length), row, token
        return 0.0, row, 0
