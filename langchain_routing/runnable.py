"""Routing around any Runnable."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.callbacks import AsyncCallbackManagerForChainRun, CallbackManagerForChainRun
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import RunnableLike, coerce_to_runnable
from langchain_core.runnables.utils import ConfigurableFieldSpec

from langchain_routing.messages import summed_usage
from langchain_routing.outputs import delivered
from langchain_routing.parts import model_name
from langchain_routing.sources import Sampler
from routing_core import fanout
from routing_core.conversation import require_text
from routing_core.options import AbstainOptions, RoutingOptions
from routing_core.poll import Outcome
from routing_core.verdict import KEY, Verdict

Input = TypeVar("Input")


class _Options(RoutingOptions, AbstainOptions):
    pass


def with_routing(
    runnable: RunnableLike[Input, Any], k: int = 3, *, include_verdict: bool = False, **options: Any
) -> Runnable[Input, Any]:
    """Runs `runnable` k times, side effects included, and returns the output that the others agree with.

    A message carries its verdict. For any other output, `include_verdict=True` returns
    `{"output": ..., "verdict": ...}`.
    """
    return RoutedRunnable(coerce_to_runnable(runnable), _Options(k=k, **options), include_verdict)


class RoutedRunnable(Runnable[Input, Any]):
    def __init__(self, runnable: Runnable[Input, Any], options: _Options, include_verdict: bool) -> None:
        self.runnable, self.options, self.include_verdict = runnable, options, include_verdict
        self._ignores_n: set[bool] = set()

    @property
    def InputType(self) -> Any:
        return self.runnable.InputType

    @property
    def OutputType(self) -> Any:
        return dict if self.include_verdict else self.runnable.OutputType

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.runnable.config_specs

    def invoke(self, input: Input, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def call(value: Input, run_manager: CallbackManagerForChainRun, config: RunnableConfig) -> Any:
            source, options = self._source(value, kwargs, run_manager, config)
            return self._output(fanout.sample(source, options), options)

        return self._call_with_config(call, input, config)

    async def ainvoke(self, input: Input, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def call(
            value: Input, run_manager: AsyncCallbackManagerForChainRun, config: RunnableConfig
        ) -> Any:
            source, options = self._source(value, kwargs, run_manager, config)
            return self._output(await fanout.asample(source, options), options)

        return await self._acall_with_config(call, input, config)

    @property
    def model_name(self) -> str:
        return model_name(self.runnable)

    async def averdict(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Verdict:
        """For an evaluation. The Runnable gets a lone question as a string."""
        value: Any = messages[0]["content"] if len(messages) == 1 else list(messages)
        return (await fanout.asample(*self._source(value, options, None, {}))).verdict

    def _source(
        self, value: Input, call: dict[str, Any], run: Any, config: RunnableConfig
    ) -> tuple[fanout.Source, _Options]:
        if isinstance(value, str):
            require_text([value])
        options, arguments = self.options.for_call(_Options, call)
        sampler = Sampler(self.runnable, value, options, arguments, run, config, as_model=False)
        return sampler.source(
            try_n=not self._ignores_n, on_n_failed=lambda: self._ignores_n.add(True)
        ), options

    def _output(self, outcome: Outcome, options: _Options) -> Any:
        # When every path was empty, any of them shows what type of output this is.
        spare = next((sample.raw for sample in outcome.samples if sample.raw is not None), None)
        output = spare if outcome.verdict.selected is None else outcome.chosen.raw
        if isinstance(output, AIMessage):
            output = output.model_copy(update={"usage_metadata": summed_usage(outcome.samples)})
        output = delivered(output, outcome.verdict, options)
        return {"output": output, KEY: outcome.verdict} if self.include_verdict else output
