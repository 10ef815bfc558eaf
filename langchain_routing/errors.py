"""The core's errors, as the kinds that LangChain's retries and middleware look for."""

import contextlib
from collections.abc import Iterator

from langchain_core.exceptions import ContextOverflowError, ModelRefusalError
from langchain_core.messages import AIMessage

from routing_core import AbstentionError, PromptTooLongError, Verdict


class ModelAbstentionError(AbstentionError, ModelRefusalError):
    def __init__(
        self, verdict: Verdict, raw_message: AIMessage | None = None, withheld: AIMessage | None = None
    ) -> None:
        super().__init__(verdict)
        self.raw_message = raw_message
        """The abstention as a message."""
        self.withheld = withheld
        """The reply that it stands for, which a person may yet approve."""


class PromptOverflowError(PromptTooLongError, ContextOverflowError):
    pass


@contextlib.contextmanager
def as_langchain_errors() -> Iterator[None]:
    try:
        yield
    except PromptTooLongError as error:
        raise PromptOverflowError(str(error)) from None
