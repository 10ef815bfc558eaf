"""Whether a verdict's answer is let through. A later gate can withhold more, but never releases an answer."""

import warnings
from collections.abc import Collection, Sequence

from routing_core.entailment import judge_for
from routing_core.grounding import check_support
from routing_core.options import AbstainOptions, AgentOptions, ThresholdOptions, ToolOptions
from routing_core.verdict import Verdict

TOLERANCE = 1e-9


def required_share(options: ThresholdOptions, k: int, *, majority: bool) -> float:
    """The share of k paths that an answer needs. A calibrator sets its own bar."""
    if options.calibrator:
        return 0.0
    if options.min_confidence is not None:
        return options.min_confidence
    return (k // 2 + 1) / k if majority else 0.0


def apply_thresholds(
    verdict: Verdict,
    options: ThresholdOptions,
    *,
    majority: bool = False,
    sources: Sequence[str] | None = None,
    question: str | None = None,
) -> Verdict:
    """`majority` makes a strict majority the threshold where the options set none."""
    if verdict.abstained:
        return verdict
    if sources is not None and not any(source.strip() for source in sources):
        return verdict.abstaining("no_sources")
    share = required_share(options, verdict.k, majority=majority)
    if verdict.selected is None or (verdict.answer is None and (share or options.calibrator or sources)):
        refused = any(path.finish_reason == "refusal" for path in verdict.paths)
        return verdict.abstaining("declined" if refused else "no_answer")
    # An explicit threshold is on the confidence, which an earlier calibrator may have refined.
    measure = verdict.agreement if options.min_confidence is None else verdict.confidence
    tied = verdict.margin <= 0 and share > 1 / verdict.k + TOLERANCE
    if measure < share - TOLERANCE or tied:
        return verdict.abstaining("uncertain" if verdict.calibrated else "disagreement")
    if sources is not None:
        verdict = check_support(verdict, sources, question, judge_for(options.entailer))
        if verdict.support is not None and verdict.support < options.min_support:
            return verdict.abstaining("unsupported")
    if calibrator := options.calibrator:
        verdict = verdict.model_copy(
            update={"confidence": calibrator.probability(verdict), "calibrated": True}
        )
        if not calibrator.accepts(verdict) or verdict.confidence < (options.min_confidence or 0):
            return verdict.abstaining("uncertain")
    return verdict


def guard_tools(verdict: Verdict, options: ToolOptions, names: Sequence[str]) -> Verdict:
    """An agent's step, which calls the tools in `names`. Calls made together stand or fall together."""
    if not names:
        return apply_thresholds(verdict, options)
    for name in names:
        if name in options.tool_confidence:
            own = options.model_copy(update={"min_confidence": options.tool_confidence[name]})
            verdict = apply_thresholds(verdict, own)
        else:
            verdict = apply_thresholds(verdict, options, majority=True)
    return verdict


def explain_doubt(verdict: Verdict, options: AgentOptions | AbstainOptions, *, asking: bool = False) -> str:
    """What an agent says in place of a step that it doubts."""
    if asking:
        return f"I need approval to go on: {verdict.explain()}"
    if "abstain_message" in options.model_fields_set or not verdict.tool_calls:
        return options.abstain_message
    return f"I am not sure enough to act, so I ran nothing: {verdict.explain()}"


def warn_of_unknown_tools(options: ToolOptions, names: Collection[str]) -> None:
    """No error, because an agent can be offered different tools at each step."""
    for name in options.tool_confidence.keys() - set(names):
        warnings.warn(f"tool_confidence names {name!r}, which is not among {sorted(names)}.", stacklevel=2)


def no_sources_verdict() -> Verdict:
    """For a query that retrieved nothing, so that no model was asked."""
    nothing = {"text": "", "answer": None, "selected": None, "votes": 0, "k": 0, "level": "none"}
    verdict = Verdict.model_validate({**nothing, "confidence": 0, "agreement": 0, "method": "none"})
    return verdict.abstaining("no_sources")
