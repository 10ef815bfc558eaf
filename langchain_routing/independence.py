"""Copying a Runnable so that each call to it is a fresh sample."""

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseLanguageModel
from langchain_core.outputs import LLMResult
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.runnables.base import RunnableBindingBase

from langchain_routing.parts import models_in, replacing
from routing_core import DependentSamplesError
from routing_core.independence import (
    SAMPLING_TEMPERATURE,
    applied,
    changes_for,
    require_independent,
    settings_for,
    temperature_for,
)
from routing_core.options import RoutingOptions


def independent(runnable: Runnable[Any, Any], options: RoutingOptions) -> Any:
    """`runnable` itself if it samples freely already. The user's objects are never changed."""
    return replacing(runnable, lambda part: _freed(part, options))


def _freed(part: Any, options: RoutingOptions) -> Any:
    if isinstance(part, BaseLanguageModel):
        return _model(part, options)
    if isinstance(part, RunnableLambda):
        for model in models_in(part.deps):
            require_independent(type(model).__name__, vars(model), options)
            if _cached(model) and options.k > 1:
                raise _cache_error(type(model).__name__)
    is_bound_model = isinstance(part, RunnableBindingBase) and any(models_in(part.bound))
    if is_bound_model and (fixed := changes_for(part.kwargs, options)):
        return part.model_copy(update={"kwargs": applied(part.kwargs, fixed)})
    return part


def _cached(model: BaseLanguageModel[Any]) -> bool:
    return model.cache is not False and (model.cache is not None or get_llm_cache() is not None)


def _cache_error(name: str) -> DependentSamplesError:
    return DependentSamplesError(
        f"{name} runs inside a function with a cache, so its samples would be copies of one reply. "
        "Give it cache=False, or wrap the model itself."
    )


def _model(model: BaseLanguageModel[Any], options: RoutingOptions) -> Runnable[Any, Any]:
    inner = getattr(model, "llm", model)
    changes: dict[str, Any]
    if type(inner).__name__ == "HuggingFacePipeline":
        changes, arguments = {}, _pipeline_arguments(inner, options)
    else:
        changes, arguments = settings_for(vars(model), options)
    if _cached(model):
        changes["cache"] = False
    if getattr(model, "streaming", False) is True:
        changes["streaming"] = False  # The model's own callbacks would get every path's tokens.
    copy = model.model_copy(update=changes) if changes else model
    return copy.bind(**arguments) if arguments else copy


def _pipeline_arguments(llm: Any, options: RoutingOptions) -> dict[str, Any]:
    """A transformers pipeline is greedy and echoes its prompt, unless each call says otherwise."""
    own = llm.pipeline._get_set_generation_params(llm.pipeline._generate_kwargs)
    arguments: dict[str, Any] = {"return_full_text": False} if llm.pipeline.task == "text-generation" else {}
    if options.k > 1:
        arguments |= {"do_sample": True, "temperature": temperature_for(own.get("temperature"), options)}
        arguments["temperature"] = arguments["temperature"] or SAMPLING_TEMPERATURE
        arguments |= {
            name: free for name, free in (("top_k", 0), ("top_p", 1.0)) if name in changes_for(own, options)
        }
    if options.tokens_per_path:
        arguments["max_new_tokens"] = options.tokens_per_path
    return {"pipeline_kwargs": arguments}


class Witness(BaseCallbackHandler):
    """Watches one path's model calls: for what `invoke` drops, and for models that no copy could reach."""

    raise_error = True
    run_inline = True

    def __init__(self, options: RoutingOptions, *, reached: bool) -> None:
        self._options, self._reached = options, reached
        self.results: list[LLMResult] = []

    def on_chat_model_start(self, serialized: dict[str, Any], messages: Any, **kwargs: Any) -> None:
        self.on_llm_start(serialized, messages, **kwargs)

    def on_llm_start(self, serialized: dict[str, Any], prompts: Any, **kwargs: Any) -> None:
        if not self._reached:
            traced = {"temperature": (kwargs.get("metadata") or {}).get("ls_temperature")}
            settings = {**traced, **(kwargs.get("invocation_params") or {})}
            require_independent((serialized or {}).get("name", "A model"), settings, self._options)

    def require_a_call(self) -> None:
        """A text LLM that finds its reply in a cache tells no callback."""
        if not (self._reached or self.results) and self._options.k > 1 and get_llm_cache() is not None:
            raise DependentSamplesError(
                "A global LLM cache is set and no model call was seen, so these samples may be copies of one "
                "cached reply. Wrap the model itself, or give each model its own cache."
            )

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        self.results.append(response)
        for generation in (generation for group in response.generations for generation in group):
            usage = getattr(getattr(generation, "message", None), "usage_metadata", None) or {}
            # This is how LangChain marks a reply from its cache.
            if not self._reached and self._options.k > 1 and usage.get("total_cost") == 0:
                raise _cache_error("A model")
