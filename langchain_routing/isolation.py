"""Running an inner call so that its tokens reach none of the caller's streams."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManager,
    BaseCallbackHandler,
    CallbackManager,
    UsageMetadataCallbackHandler,
)
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langchain_core.tracers._streaming import _StreamingCallbackHandler
from langchain_core.tracers.base import AsyncBaseTracer, BaseTracer
from langchain_core.tracers.context import _configure_hooks

from routing_core.collecting import setting

PROGRESS_EVENT = "routing_progress"


@contextlib.contextmanager
def isolated(
    run: BaseRunManager | None,
    config: RunnableConfig | None = None,
    *,
    count_usage: bool,
    handlers: Sequence[BaseCallbackHandler] = (),
) -> Iterator[RunnableConfig]:
    """The config for the inner call. Only tracers see it, and with `count_usage` token counters too.

    LangChain also passes callbacks down through context variables. It clears those, and no others.
    """
    kinds = (BaseTracer, AsyncBaseTracer, *([UsageMetadataCallbackHandler] if count_usage else []))
    inherited = run.inheritable_handlers if run else []
    kept = [h for h in inherited if isinstance(h, kinds) and not isinstance(h, _StreamingCallbackHandler)]
    manager = CallbackManager(
        [*kept, *handlers], [*kept, *handlers], parent_run_id=run.run_id if run else None
    )
    outer = ensure_config(config)
    inner: RunnableConfig = {**outer, "callbacks": manager}
    for name in ("run_id", "run_name"):
        inner.pop(name, None)  # type: ignore[misc]
    hooks: list[ContextVar[Any]] = [] if count_usage else [var for var, *_ in _configure_hooks if var.get()]
    tokens = [var.set(None) for var in hooks] + [var_child_runnable_config.set(inner)]
    try:
        yield inner
    finally:
        for token in tokens:
            token.var.reset(token)


def passing_on(config: RunnableConfig | None) -> contextlib.AbstractContextManager[None]:
    """A chat model's own code is not given the call's config, which can choose the model that it wraps."""
    outer = var_child_runnable_config.get() or {}
    inner: RunnableConfig = {**outer, "configurable": ensure_config(config)["configurable"]}
    return setting(var_child_runnable_config, inner)


class Progress:
    """Custom events that count finished paths. They hold no text, since any path may be withheld."""

    def __init__(self, run: BaseRunManager | None, k: int) -> None:
        self._run, self._k, self._finished = run, k, 0

    def advance(self, paths: int) -> None:
        if self._run and self._run.handlers and paths:
            CallbackManager(self._run.handlers).on_custom_event(**self._event(self._run, paths))

    async def aadvance(self, paths: int) -> None:
        if self._run and self._run.handlers:
            await AsyncCallbackManager(self._run.handlers).on_custom_event(**self._event(self._run, paths))

    def reach(self, finished: int, _tokens: int) -> None:
        self.advance(finished - self._finished)

    def _event(self, run: BaseRunManager, paths: int) -> dict[str, Any]:
        self._finished += paths
        data = {"finished": min(self._finished, self._k), "k": self._k}
        return {"name": PROGRESS_EVENT, "data": data, "run_id": run.run_id}
