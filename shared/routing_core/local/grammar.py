"""Holding a reply to a JSON Schema, token by token."""

import functools
from collections.abc import Collection
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from routing_core.errors import PromptError

# Small models pad freely spaced JSON for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Models write other scripts as \uXXXX. By default only control characters may follow \u.
_LAYOUT["json_allow_general_unicode_escapes"] = True


class Grammar:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._grammar = LLMatcher.grammar_from_json_schema(_closed(schema), defaults=_LAYOUT)
        if problem := LLMatcher.validate_grammar(self._grammar):
            raise PromptError(f"This JSON Schema cannot be enforced: {problem}")

    def matcher(self, tokenizer: Any, width: int, ends: Collection[int]) -> LLMatcher:
        """The state of one path."""
        end = tokenizer.eos_token_id if tokenizer.eos_token_id in ends else min(ends)
        return LLMatcher(_vocabulary(tokenizer, max(width, len(tokenizer)), end), self._grammar, log_level=0)


def constrain(logits: Tensor, matcher: LLMatcher) -> Tensor:
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8), bitorder="little")
    return logits.masked_fill(torch.from_numpy(bits[: len(logits)] == 0).to(logits.device), -torch.inf)


@functools.lru_cache(maxsize=8)
def _vocabulary(tokenizer: Any, width: int, end: int) -> Any:
    return llguidance.hf.from_tokenizer(tokenizer, n_vocab=width, eos_token=end)


def _closed(schema: Any) -> Any:
    """JSON Schema allows keys that it does not list, and a model that may invent keys does."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {
        name: value if name in ("const", "enum", "allOf") else _closed(value)
        for name, value in schema.items()
    }
    lists_keys = schema.get("type") == "object" and "properties" in schema and "allOf" not in schema
    return {"additionalProperties": False, **closed} if lists_keys else closed
