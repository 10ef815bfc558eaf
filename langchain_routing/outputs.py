"""Putting a verdict on a Runnable's output, whatever its type."""

from typing import Any

from langchain_core.messages import AIMessage

from langchain_routing.errors import ModelAbstentionError
from langchain_routing.messages import abstention, with_verdict
from langchain_routing.sources import answer_key
from routing_core import Verdict
from routing_core.collecting import report
from routing_core.options import AbstainOptions
from routing_core.verdict import KEY


def delivered(output: Any, verdict: Verdict, options: AbstainOptions) -> Any:
    """The output, or the abstention in its type. A type that cannot hold a sentence raises."""
    key = answer_key(output) or (
        "output" if isinstance(output, dict) and output.keys() == {"output", KEY} else None
    )
    reply = output[key] if key else output
    if not verdict.abstained:
        reply = with_verdict(reply, verdict) if isinstance(reply, AIMessage) else reply
    elif options.on_abstain == "raise" or key == "raw" or not isinstance(reply, AIMessage | str | Verdict):
        raise ModelAbstentionError(verdict)
    elif isinstance(reply, AIMessage):
        reply = abstention(reply, verdict, options.abstain_message)
    else:
        reply = options.abstain_message
    report(verdict)
    if key:
        return {**output, key: reply} | ({} if key == "raw" else {KEY: verdict.to_dict()})
    return verdict if isinstance(output, Verdict) else reply
