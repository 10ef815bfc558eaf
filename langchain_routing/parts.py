"""Looking inside a composed Runnable, and copying it with some parts replaced."""

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.runnables import Runnable, RunnableBinding
from pydantic import BaseModel


def unbound(runnable: Runnable[Any, Any]) -> tuple[Runnable[Any, Any], dict[str, Any]]:
    """What a binding wraps, and the arguments it binds."""
    arguments: dict[str, Any] = {}
    while isinstance(runnable, RunnableBinding):
        arguments = {**runnable.kwargs, **arguments}
        runnable = runnable.bound
    return runnable, arguments


def parts_of(node: Any) -> Iterator[Any]:
    """`node` and all that it is made of, down to its models."""
    yield node
    for part in _children(node).values():
        yield from parts_of(part)


def models_in(node: Any) -> Iterator[BaseLanguageModel[Any]]:
    return (part for part in parts_of(node) if isinstance(part, BaseLanguageModel))


def model_name(runnable: Runnable[Any, Any]) -> str:
    def name(model: Any) -> str:
        given = (getattr(model, field, None) for field in ("model_name", "model", "model_id"))
        return next((value for value in given if isinstance(value, str) and value), type(model).__name__)

    return ", ".join(dict.fromkeys(map(name, models_in(runnable)))) or runnable.get_name()


def replacing(node: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to each part, innermost first. What it leaves alone is not copied."""
    changed = {
        name: new for name, old in _children(node).items() if (new := replacing(old, change)) is not old
    }
    if changed and isinstance(node, dict):
        node = {**node, **changed}
    elif changed and isinstance(node, list | tuple):
        node = type(node)(changed.get(index, item) for index, item in enumerate(node))
    elif changed:
        node = node.model_copy(update=changed)
    return change(node)


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, list | tuple | dict):
        return node if isinstance(node, dict) else dict(enumerate(node))
    if isinstance(node, Runnable) and isinstance(node, BaseModel) and not isinstance(node, BaseLanguageModel):
        return {name: value for name, value in vars(node).items() if _holds_runnable(value)}
    return {}


def _holds_runnable(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        # One item tells, and a retriever's list of documents can be long.
        return _holds_runnable(next(iter(value.values() if isinstance(value, dict) else value), None))
    return isinstance(value, Runnable)
