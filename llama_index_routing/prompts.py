"""What LlamaIndex puts to an LLM, and what must be kept out of it."""

import re
from collections.abc import Sequence

from llama_index.core.llms import ChatMessage, TextBlock
from llama_index.core.memory.chat_summary_memory_buffer import SUMMARIZE_PROMPT
from llama_index.core.memory.memory_blocks import fact

from routing_core.verdict import KEY

Prompt = str | list[ChatMessage]

_FACT_INSTRUCTIONS = tuple(
    template.template_str.partition("{")[0].strip()
    for template in (fact.DEFAULT_FACT_EXTRACT_PROMPT, fact.DEFAULT_FACT_CONDENSE_PROMPT)
)


def keeps_memory(prompt: Prompt) -> bool:
    """Whether a memory is asking for its summary. It opens no span, so only its prompt shows that."""
    if isinstance(prompt, str):
        return False
    summarises = (prompt[0].role, prompt[0].content) == ("system", SUMMARIZE_PROMPT)
    return summarises or (prompt[-1].content or "").startswith(_FACT_INSTRUCTIONS)


def without_verdicts(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Some providers are sent a message's extra fields."""
    return [
        message.model_copy(update={"additional_kwargs": {k: v for k, v in extra.items() if k != KEY}})
        if KEY in (extra := message.additional_kwargs)
        else message
        for message in messages
    ]


def without_abstention(prompt: Prompt, sentence: str) -> Prompt:
    """A refining step shows it as the answer so far, which a model would repeat."""
    shown = re.compile(f"(?<=[Aa]nswer: ){re.escape(sentence)}")
    if isinstance(prompt, str):
        return shown.sub("", prompt)
    messages = [message.model_copy(deep=True) for message in prompt]
    for block in (block for message in messages for block in message.blocks):
        if isinstance(block, TextBlock):
            block.text = shown.sub("", block.text)
    return messages
