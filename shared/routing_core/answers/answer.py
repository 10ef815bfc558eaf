"""What a reply was read as."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Answer:
    """Equal answers agree. Unequal ones of some kinds still may; `agreement` decides that."""

    kind: str
    key: Hashable
    shown: str = field(compare=False)
    fields: dict[str, Any] = field(default_factory=dict, compare=False)
    """The key of each field of a JSON object or of a tool's arguments."""


DECLINED = Answer("declined", None, "")
"""The model refused, or said that it does not know."""
