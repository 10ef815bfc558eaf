"""Command-line arguments, made from the options that the core declares."""

import argparse
import types
import typing
from collections.abc import Collection
from typing import Any

from routing_core.options import Options

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

# The command has no sources.
_NEVER = ("min_support",)


def add_options(parser: Any, kind: type[Options], title: str, skip: Collection[str] = ()) -> None:
    """An option that is not given is left out, so that the core's default applies."""
    group = parser.add_argument_group(title)
    for name, field in sorted(kind.model_fields.items(), key=lambda item: item[0] not in ("model", "k")):
        if name not in (*_NEVER, *skip):
            shown = f" (default: {field.default})" if field.default else ""
            group.add_argument(
                f"--{name.replace('_', '-')}",
                default=argparse.SUPPRESS,
                help=f"{field.description}{shown}".replace("%", "%%"),
                **_argument_for(field.annotation, field.default),
            )


def with_default_model(options: dict[str, Any]) -> dict[str, Any]:
    return options if "base_url" in options else {"model": DEFAULT_MODEL, **options}


def _argument_for(annotation: Any, default: Any) -> dict[str, Any]:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        return _argument_for(inner[0], default)
    if origin is typing.Literal:
        return {"choices": inner}
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction if default else "store_true"}
    if origin is list:
        item = _argument_for(inner[0], None)
        return {**item, "action": "extend", "nargs": "+"} if "type" in item else {**item, "action": "append"}
    return {"type": annotation, "metavar": "N"} if annotation in (int, float) else {"metavar": "TEXT"}
