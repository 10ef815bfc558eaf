"""What both methods end in. Verdicts are stored in checkpoints, so a change of fields needs a migration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

KEY = "verdict"
"""Where a verdict travels in a framework's metadata."""

_BRIEF_ANSWER = 80

Level = Literal["unanimous", "strong_majority", "moderate_majority", "minimal_plurality", "split", "none"]
Reason = Literal["no_answer", "declined", "disagreement", "uncertain", "unsupported", "no_sources"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Path(_Record):
    text: str
    answer: str | None = None
    """None if the path cast no vote."""
    finish_reason: str = "stop"
    score: float | None = None
    """The sum of its similarities to the other paths, where they were embedded."""
    group: int | None = None
    """Paths that agree share a group; 0 is the largest."""
    tool_calls: tuple[dict[str, Any], ...] = ()
    logprob: float | None = None


class Usage(_Record):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0


class Evidence(_Record):
    sentence: str
    support: float
    source: int | None
    """The index of the passage that best supports the sentence."""
    passage: str | None
    """The part of that passage that was read."""


class Verdict(_Record):
    version: Literal[1] = 1
    text: str
    answer: str | None
    selected: int | None
    abstained: bool = False
    reason: Reason | None = None
    votes: int
    """The size of the largest group."""
    k: int
    level: Level
    confidence: float
    """`agreement`, or if `calibrated` the chance that the answer is right."""
    calibrated: bool = False
    agreement: float
    """The share of the k paths behind the chosen answer."""
    margin: float = 0.0
    """That share, less the strongest rival's."""
    paths: tuple[Path, ...] = ()
    paths_run: int = 0
    """How many paths ran to their end, where early stopping ended the rest."""
    distinct: int = 0
    """How many different replies there were."""
    method: str
    settings: dict[str, Any] = {}
    """The model and options that a calibrator must have been fitted on."""
    usage: Usage = Usage()
    fields: dict[str, float] = {}
    """For JSON and tool arguments, the share of paths behind each field of the chosen answer."""
    diversity: float | None = None
    logprob: float | None = None
    """The mean log-probability of a token, over the paths behind the answer."""
    length: float | None = None
    """The logarithm of the number of words in a reply, over the same paths."""
    copied: bool = False
    """The answer is a number that the question itself gives."""
    support: float | None = None
    """The support of the least supported sentence."""
    evidence: tuple[Evidence, ...] = ()

    @property
    def tool_calls(self) -> tuple[dict[str, Any], ...]:
        return () if self.selected is None or not self.paths else self.paths[self.selected].tool_calls

    def to_dict(self) -> dict[str, Any]:
        """JSON builtins only, which every checkpointer can store."""
        return self.model_dump(mode="json")

    def in_brief(self) -> dict[str, Any]:
        """A few dozen tokens of it, with no path's text and no withheld answer."""
        kept = {"selected", "reason", "votes", "k", "level", "confidence", "calibrated"}
        kept |= {"agreement", "margin", "method"}
        rest = self.model_dump(include=kept, exclude_defaults=True)
        answer = None if self.abstained else self.answer and self.answer[:_BRIEF_ANSWER]
        return {"text": "", "answer": answer, "abstained": self.abstained, **rest}

    @classmethod
    def find(cls, *metadata: Any) -> Verdict | None:
        """The verdict in the first of these mappings that holds one."""
        for mapping in metadata:
            if isinstance(mapping, Mapping) and isinstance(found := mapping.get(KEY), Mapping | cls):
                return cls.model_validate(found)
        return None

    def abstaining(self, reason: Reason) -> Verdict:
        return self if self.abstained else self.model_copy(update={"abstained": True, "reason": reason})

    def explain(self) -> str:
        """Why, in words that do not give the answer away."""
        agreed = f"{round(self.agreement * self.k)} of {self.k} paths agree"
        endings = {path.finish_reason for path in self.paths}
        return {
            None: f"{agreed}.",
            "no_answer": "no path gave a whole answer"
            + ("; raise max_new_tokens." if "length" in endings else "."),
            "declined": "the model declined or did not know.",
            "disagreement": f"{agreed}, which is too few or a tie.",
            "uncertain": f"a {self.confidence:.0%} chance of being right is below the threshold.",
            "unsupported": "the sources do not support the answer.",
            "no_sources": "there are no sources to support an answer.",
        }[self.reason]


def level_of(votes: int, runner_up: int, k: int) -> Level:
    """The NoisyCoconut paper's categories, which it names for k = 5, as shares."""
    if votes in (0, k):
        return "unanimous" if votes else "none"
    if 2 * votes > k:
        return "strong_majority" if 5 * votes >= 4 * k else "moderate_majority"
    return "minimal_plurality" if votes > max(runner_up, 1) else "split"
