"""Asking a small model whether one text follows from another."""

import functools
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from routing_core.answers.quantities import quantities
from routing_core.answers.words import topic, words
from routing_core.errors import ModelLoadError
from routing_core.native import release_idle_threads

Judge = Callable[[str, str], tuple[float, float]]
"""From a premise and a claim to the probabilities of entailment and of contradiction."""

# About 300 tokens of English, which leaves room for the claim in a 512-token window.
EXCERPT_CHARACTERS = 1300
_IDENTIFIER = re.compile(
    r"[\[(].+|[^\W\d]\w*[\d_@/]\S*|\w+\.\w\w+\S*|--?[a-z]\w*|[<>=+*^|\\#]|[^\w\x00-\u2100]"
)
_NOT_LATIN = re.compile(r"[^\W\d_a-zA-Z\u00c0-\u024f\u1e00-\u1eff]+")
_loading = threading.Lock()


def details(text: str) -> set[Hashable]:
    """Figures, symbols and identifiers. Entailment models pass over a changed one, so they must match."""
    figures = {
        quantity.value
        for quantity in quantities(text)
        if not text[slice(*quantity.span)].strip().lower().startswith("one")
    }
    return {*figures, *(word for word in words(text) if _IDENTIFIER.fullmatch(word))}


def excerpt(parts: Sequence[str], claim: str) -> str:
    """As many sentences as the model can read, those nearest the claim first, in their own order."""
    if sum(map(len, parts)) <= EXCERPT_CHARACTERS:
        return " ".join(parts)
    about = topic(claim)
    kept: list[int] = []
    room = EXCERPT_CHARACTERS
    for index in sorted(range(len(parts)), key=lambda index: -len(topic(parts[index]) & about)):
        room -= len(parts[index])
        if room < 0 and kept:
            break
        kept.append(index)
    return " ".join(parts[index] for index in sorted(kept))


def judge_for(entailer: str | Callable[[str, str], Any]) -> Judge:
    """Nothing loads until the judge is first asked."""
    if callable(entailer):
        return entailer

    def judge(premise: str, claim: str) -> tuple[float, float]:
        with _loading:
            model = _load(entailer)
        return model(premise, claim)

    return judge


@functools.cache
def _load(name: str) -> Judge:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from routing_core.local.hub import cache_only, explaining_failure, pick_device
    from routing_core.local.kernels import pack_for_cpu

    with explaining_failure(name):
        offline = cache_only(name)
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=offline)
        network = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, local_files_only=offline
        )
    labels = {label.lower(): index for index, label in network.config.id2label.items()}
    if not {"entailment", "contradiction"} <= labels.keys():
        raise ModelLoadError(f"{name!r} is not an entailment model: its labels are {sorted(labels)}.")
    network = network.to(pick_device()).eval()
    device = network.device
    if device.type == "cpu":
        pack_for_cpu(network)
    window = min(tokenizer.model_max_length, network.config.max_position_embeddings)
    reads_other_scripts = len(tokenizer) > 200_000
    running = threading.Lock()

    @functools.lru_cache(maxsize=2048)
    def judge(premise: str, claim: str) -> tuple[float, float]:
        # An English model finds entailment between any two texts that it cannot read.
        if not reads_other_scripts and any(run not in premise for run in _NOT_LATIN.findall(claim)):
            return 0.0, 1.0
        with running, torch.inference_mode():
            inputs = tokenizer(premise, claim, return_tensors="pt", verbose=False)
            if inputs["input_ids"].shape[1] > window:
                return 0.0, 1.0
            chances = network(**inputs.to(device)).logits[0].softmax(-1).tolist()
        release_idle_threads()
        return chances[labels["entailment"]], chances[labels["contradiction"]]

    return judge
