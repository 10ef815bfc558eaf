"""From a conversation to token ids, split where the latent steps go."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from routing_core.conversation import Message, Request
from routing_core.errors import PromptError


@dataclass(frozen=True)
class Prompt:
    before: list[int]
    after: list[int]
    vocabulary: int
    fillers: Tensor
    """The tokens that a soft token mixes."""
    stop: tuple[str, ...] = ()
    """Text that ends a reply in this format, beside the model's own end tokens."""

    def __len__(self) -> int:
        return len(self.before) + len(self.after)


def encode(tokenizer: Any, request: Request, placement: str | None) -> Prompt:
    """`placement` is the turn that holds the latent steps, or None if there are none."""
    if request.offered_tools and not renders_tools(tokenizer):
        cause = "its chat template ignores them" if tokenizer.chat_template else "it has no chat template"
        raise PromptError(f"{tokenizer.name_or_path!r} cannot call tools: {cause}.")
    request = _showing_schema(request)
    if not tokenizer.chat_template or request.verbatim:
        return _encode_plain(tokenizer, request, placement)
    ids = _render(tokenizer, request.messages, request.offered_tools)
    split = _end_of_last_turn(tokenizer, request, ids) if placement == "user" else len(ids)
    opening = ""
    if "<|channel|>" in tokenizer.added_tokens_encoder and (
        request.forced_tools or request.schema is not None
    ):
        opening = "<|channel|>final<|message|>"  # gpt-oss writes nothing outside a channel.
    elif request.forced_tools and "<tool_call>" in str(tokenizer.chat_template):
        opening = "<tool_call>\n"
    elif "<|channel|>" in tokenizer.added_tokens_encoder and placement == "assistant":
        ids += tokenizer.encode("<|channel|>analysis<|message|>", add_special_tokens=False)
        split = len(ids)
    return Prompt(
        ids[:split],
        ids[split:] + tokenizer.encode(opening, add_special_tokens=False),
        len(tokenizer),
        filler_ids(tokenizer),
    )


@functools.lru_cache(maxsize=16)
def renders_tools(tokenizer: Any) -> bool:
    """A template that has no place for tools drops them without a word."""
    messages = [{"role": "user", "content": "?"}]
    function = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    return bool(tokenizer.chat_template) and _render(tokenizer, messages, tools) != _render(
        tokenizer, messages, ()
    )


def _showing_schema(request: Request) -> Request:
    """A grammar makes the reply valid, but only the schema tells the model what the fields mean."""
    if request.schema is None or request.forced_tools or request.verbatim:
        return request
    note = f"\n\nReply with JSON that meets this schema: {json.dumps(request.schema, ensure_ascii=False)}"
    *earlier, last = request.messages
    messages = [*earlier, {**last, "content": last["content"] + note}]
    return dataclasses.replace(request, messages=messages, text=request.text and f"{request.text}{note}\n")


def _render(tokenizer: Any, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[int]:
    try:
        ids: list[int] = tokenizer.apply_chat_template(
            list(messages),
            tools=list(tools) or None,
            add_generation_prompt=True,
            sanitize_control_tokens=True,
            return_dict=False,
        )
    except TemplateError as error:
        raise PromptError(f"The model's chat template rejects this conversation: {error}") from error
    return ids


def _end_of_last_turn(tokenizer: Any, request: Request, ids: list[int]) -> int:
    """Templates do not say where a message ends, but what follows it is the same whatever it holds."""
    *earlier, last = request.messages
    filler = "y" if last["content"].rstrip().endswith("x") else "x"
    other = _render(
        tokenizer, [*earlier, {**last, "content": f"{last['content']} {filler}"}], request.offered_tools
    )
    if other == ids:
        raise PromptError(f"The model's chat template leaves out {last['role']!r} messages.")
    shared = next(n for n, (a, b) in enumerate(zip(ids[::-1], other[::-1], strict=False)) if a != b)
    end = len(ids) - shared
    # Past a closing tag such as </tool_response>, so that latents cannot read as more of a tool's result.
    special = special_ids(tokenizer)
    return next((i for i in range(end, len(ids)) if ids[i] in special), end)


@functools.lru_cache(maxsize=16)
def special_ids(tokenizer: Any) -> frozenset[int]:
    return frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)


@functools.lru_cache(maxsize=16)
def filler_ids(tokenizer: Any) -> Tensor:
    """Spaces and punctuation.

    Latents that can spell words write the start of an answer into the prompt. The model then leaves that
    start out of its reply, or skips its working.
    """
    added, is_filler = tokenizer.added_tokens_decoder, re.compile(r"[\s!-/:-@\[-`{-~]*").fullmatch
    # Decoding a whole vocabulary takes a second. A name with a letter or digit is a word, or else a byte.
    spells = re.compile(r"(?!<0x..>$).*[A-Za-z0-9]", re.DOTALL).match
    ids = sorted(i for name, i in tokenizer.get_vocab().items() if not spells(name) and i not in added)
    texts = tokenizer.batch_decode([[index] for index in ids])
    with torch.inference_mode(False):
        return torch.tensor([index for index, text in zip(ids, texts, strict=True) if is_filler(text)])


def _encode_plain(tokenizer: Any, request: Request, placement: str | None) -> Prompt:
    text = request.text
    stop: tuple[str, ...] = ()
    if text is None:
        turns = [f"{message['role'].title()}: {message['content']}\n" for message in request.messages]
        text, stop = "".join(turns) + "Assistant:", ("\nUser:", "\nAssistant:", "\nSystem:")
    ids = tokenizer.encode(text, split_special_tokens=not request.verbatim, add_special_tokens=True)
    if request.verbatim and len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id:
        ids = ids[1:]
    split = len(ids)
    if placement == "user":
        # At the very end, latent steps would continue the text and use up the answer. They go before the
        # last line, which is the cue ("A:") in most prompts.
        cue = text[max(text.rstrip().rfind("\n"), 0) :]
        split = max(len(ids) - len(tokenizer.encode(cue, add_special_tokens=False)), 0)
        if split == 0:
            ids, split = [*tokenizer.encode(tokenizer.bos_token or "\n", add_special_tokens=False), *ids], 1
    return Prompt(ids[:split], ids[split:], len(tokenizer), filler_ids(tokenizer), stop)
