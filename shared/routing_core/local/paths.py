"""Sampling the replies of forked paths as one batch."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from routing_core.local.decoder import Decoder, Step, Steps
from routing_core.local.drafting import Drafter
from routing_core.local.grammar import constrain
from routing_core.local.prompts import special_ids
from routing_core.local.sampling import sample_tokens
from routing_core.options import LocalOptions
from routing_core.repetition import ends_in_loop
from routing_core.sample import Sample

# Special tokens that are kept in the text, because reasoning and tool calls are told apart by them.
_STRUCTURE = {
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel|>", "<|message|>"),
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"),
}


@dataclass
class RunningPath:
    index: int
    stream: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    state: Tensor | None = None
    finish_reason: str | None = None
    matcher: LLMatcher | None = None


class Writer:
    """Decodes paths until each ends, hits a limit or loops."""

    def __init__(self, network: Any, tokenizer: Any, options: LocalOptions, limit: int, stop: Sequence[str]):
        self._tokenizer, self._options, self._limit, self._stop = tokenizer, options, limit, stop
        ends = network.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        self._special = special_ids(tokenizer) | self.ends
        self._hidden = self._special - {tokenizer.added_tokens_encoder.get(token) for token in _STRUCTURE}

    def write(
        self,
        decoder: Decoder,
        step: Step,
        paths: list[RunningPath],
        prompt: Sequence[int],
        finished: Callable[[RunningPath], Steps[bool]],
    ) -> Steps[None]:
        """A path leaves the batch as it ends, and goes to `finished`, which says whether to stop."""
        drafter = Drafter(prompt if decoder.cheap_rows else ())
        drafts: list[list[int]] = [[] for _ in paths]
        while True:
            # A grammar must see each token before the next is chosen.
            if decoder.unread_steps > 1 and not paths[0].matcher:
                ended = yield from self._sample_unread(decoder, step, paths)
            else:
                ended = self._sample_through(step, paths, drafts, drafter)
            for row in ended:
                if (yield from finished(paths[row])):
                    return
            running = [row for row in range(len(paths)) if row not in ended]
            if not running:
                return
            for row in running:
                if drafts[row]:
                    decoder.retract(row, len(drafts[row]))
            if ended:
                decoder.keep(running)
                paths = [paths[row] for row in running]
            drafts = drafter.drafts([path.tokens for path in paths], decoder.cheap_rows - len(paths))
            step = yield from decoder.extend(
                [[path.tokens[-1], *draft] for path, draft in zip(paths, drafts, strict=True)]
            )

    def _sample_through(
        self, step: Step, paths: list[RunningPath], drafts: list[list[int]], drafter: Drafter
    ) -> list[int]:
        """Each path samples on for as long as it follows its draft, of which the rest is left in `drafts`.

        Returns the rows of the paths that have ended.
        """
        starts = itertools.accumulate((len(draft) + 1 for draft in drafts), initial=0)
        places, ended = dict(zip(range(len(paths)), starts, strict=False)), []
        while places:
            tokens, logprobs = self._choose(
                step.logits[list(places.values())], [paths[row] for row in places]
            )
            following = {}
            for (row, place), token, logprob in zip(
                places.items(), tokens.tolist(), logprobs.tolist(), strict=True
            ):
                if not self._take(paths[row], token, logprob, step.state[place]):
                    ended.append(row)
                    continue
                drafter.learn(paths[row].tokens)
                if drafts[row][:1] == [token]:
                    del drafts[row][0]
                    following[row] = place + 1
            places = following
        return ended

    def _sample_unread(self, decoder: Decoder, step: Step, paths: list[RunningPath]) -> Steps[list[int]]:
        """Several tokens for each path, which stay on the device until the last. Returns the ended rows."""
        taken = [(*self._choose(step.logits, paths), step.state)]
        for _ in range(min(decoder.unread_steps - 1, self._limit - len(paths[0].tokens))):
            step = yield from decoder.feed(taken[-1][0][:, None])
            taken.append((*self._choose(step.logits, paths), step.state))
        ended: list[int] = []
        for tokens, logprobs, states in taken:
            for row, chosen in enumerate(zip(tokens.tolist(), logprobs.tolist(), states, strict=True)):
                if row not in ended and not self._take(paths[row], *chosen):
                    ended.append(row)
        return ended

    def _take(self, path: RunningPath, token: int, logprob: float, state: Tensor) -> bool:
        """Add the token that was chosen at `state`. Returns whether the path goes on."""
        if path.tokens and path.tokens[-1] not in self._special:
            path.state = state
        # A path cut short stays for one more token, which gives the state at its last.
        if path.finish_reason is not None:
            return False
        self._extend(path, token, logprob)
        return token not in self.ends

    def _choose(self, logits: Tensor, paths: list[RunningPath]) -> tuple[Tensor, Tensor]:
        """A token for each path, with its log-probability."""
        allowed, options = logits, self._options
        if paths[0].matcher:
            allowed = torch.stack(
                [constrain(row, p.matcher) for row, p in zip(logits, paths, strict=True) if p.matcher]
            )
        tokens = sample_tokens(allowed, options.temperature, options.top_p, [path.stream for path in paths])
        return tokens, logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]

    def sample(self, path: RunningPath, input_tokens: int) -> Sample:
        text = self._text(path.tokens)
        if not path.matcher:
            text = text[: min((text.find(stop) for stop in self._stop if stop in text), default=None)]
        return Sample(
            text=text,
            finish_reason=path.finish_reason or "cancelled",
            input_tokens=input_tokens,
            output_tokens=len(path.tokens),
            logprob=float(np.mean(path.logprobs)) if path.logprobs else None,
            state=None if path.state is None else path.state.float().cpu().numpy(),
        )

    def _extend(self, path: RunningPath, token: int, logprob: float) -> None:
        path.tokens.append(token)
        path.logprobs.append(logprob)
        if path.matcher and not path.matcher.consume_token(token):
            path.finish_reason = "error"
        elif token in self.ends or (
            path.matcher.is_stopped() if path.matcher else self._reached_stop(path.tokens)
        ):
            path.finish_reason = "stop"
        elif len(path.tokens) >= self._limit:
            path.finish_reason = "length"
        elif not path.matcher and ends_in_loop(path.tokens):
            path.finish_reason = "loop"

    def _reached_stop(self, tokens: list[int]) -> bool:
        # A token holds at least one byte, so a stop string lies within as many tokens as it has bytes.
        return any(stop in self._text(tokens[-len(stop.encode()) - 1 :]) for stop in self._stop)

    def _text(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden]
        return str(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))
