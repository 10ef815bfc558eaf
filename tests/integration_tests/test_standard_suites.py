"""LangChain's own integration suite, on a real model."""

from langchain_tests.integration_tests import ChatModelIntegrationTests

from langchain_routing import ChatNoisyCoconut, ChatRouting
from real import GRANITE


class Suite(ChatModelIntegrationTests):
    __test__ = False

    @property
    def supports_json_mode(self):
        return True

    @property
    def model_override_value(self):
        return GRANITE


class TestNoisyCoconut(Suite):
    __test__ = True

    @property
    def chat_model_class(self):
        return ChatNoisyCoconut

    @property
    def chat_model_params(self):
        # The suite asks for jokes, on which paths have no reason to agree.
        return {"model": GRANITE, "k": 2, "min_confidence": 0, "seed": 0, "max_new_tokens": 150}


class Repeatable(ChatNoisyCoconut):
    """The wrapper lifts a seed that it can see, and with none so small a model fails by chance."""

    def _arguments(self, messages, run, call):
        return super()._arguments(messages, run, {**call, "seed": 0})


class TestRouting(Suite):
    __test__ = True

    @property
    def chat_model_class(self):
        return ChatRouting

    @property
    def chat_model_params(self):
        return {"llm": Repeatable(model=GRANITE, k=2, min_confidence=0, max_new_tokens=150), "k": 2}
