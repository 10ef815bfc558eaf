"""A local model as a text LLM."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM
from langchain_core.outputs import Generation, LLMResult

from langchain_routing.chat_base import VerdictChatModel
from langchain_routing.errors import ModelAbstentionError, as_langchain_errors
from routing_core import Verdict, noisy_coconut
from routing_core.collecting import report
from routing_core.conversation import Request
from routing_core.independence import sampling_options
from routing_core.options import AbstainOptions, LocalOptions
from routing_core.verdict import KEY


class NoisyCoconutLLM(LocalOptions, AbstainOptions, BaseLLM):
    """NoisyCoconut with text in and out. `generate` keeps the verdict in `generation_info`."""

    _unused: ClassVar[frozenset[str]] = VerdictChatModel._unused

    @property
    def _llm_type(self) -> str:
        return "noisy-coconut"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"routing": self.describe(), "model": self.model_identity}

    def get_token_ids(self, text: str) -> list[int]:
        return noisy_coconut.token_ids(self, text)

    async def averdict(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Verdict:
        return (await noisy_coconut.arun(sampling_options(self, options), Request.of(messages))).verdict

    def _options(self, stop: list[str] | None, call: dict[str, Any]) -> tuple[AbstainOptions, LocalOptions]:
        handling, call = self.for_call(AbstainOptions, call)
        return handling, sampling_options(self, {**call, "stop": stop} if stop else call)

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        handling, options = self._options(stop, kwargs)
        with as_langchain_errors():
            outcomes = noisy_coconut.run_many(options, [Request.of(text) for text in prompts])
        return _result([outcome.verdict for outcome in outcomes], handling)

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        handling, options = self._options(stop, kwargs)
        with as_langchain_errors():
            outcomes = await noisy_coconut.arun_many(options, [Request.of(text) for text in prompts])
        return _result([outcome.verdict for outcome in outcomes], handling)


def _result(verdicts: list[Verdict], handling: AbstainOptions) -> LLMResult:
    generations = []
    for verdict in verdicts:
        if verdict.abstained and handling.on_abstain == "raise":
            raise ModelAbstentionError(verdict)
        report(verdict)
        text = handling.abstain_message if verdict.abstained else verdict.text
        generations.append([Generation(text=text, generation_info={KEY: verdict.to_dict()})])
    return LLMResult(generations=generations)
