"""Turning replies into vectors."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routing_core.native import release_idle_threads

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

# Fast tokenizers cannot be shared between threads.
_lock = threading.Lock()


def embed(texts: Sequence[str], embedder: Any) -> NDArray[np.float64]:
    """A row for each text. Equal texts are embedded once, so that they tie exactly."""
    distinct = list(dict.fromkeys(texts))
    if embedder is None or isinstance(embedder, str):
        with _lock:
            vectors = _embed_whole(_load(embedder or DEFAULT_EMBEDDER), distinct)
    elif hasattr(embedder, "embed_documents"):
        vectors = embedder.embed_documents(distinct)
    elif hasattr(embedder, "get_text_embedding_batch"):
        vectors = embedder.get_text_embedding_batch(distinct)
    elif hasattr(embedder, "max_seq_length"):
        with _lock:
            vectors = _embed_whole(embedder, distinct)
    else:
        vectors = embedder(distinct)
    release_idle_threads()
    array = np.asarray(vectors, dtype=np.float64)
    if array.ndim != 2 or len(array) != len(distinct) or not np.isfinite(array).all():
        raise ValueError(
            f"The embedder must give a finite vector for each text; {len(distinct)} gave {array.shape}."
        )
    rows = {text: row for row, text in enumerate(distinct)}
    return array[[rows[text] for text in texts]]


@functools.cache
def _load(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    from routing_core.local.hub import cache_only, explaining_failure

    with explaining_failure(name):
        return SentenceTransformer(name, local_files_only=cache_only(name))


def _embed_whole(model: Any, texts: list[str]) -> list[NDArray[np.float32]]:
    """The mean over even pieces of each text, because the model drops whatever overruns its window."""
    room = model.max_seq_length - 8
    pieces = []
    for text in texts:
        encoded = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = encoded["offset_mapping"]
        count = max(-(-len(offsets) // room), 1)
        cuts = [offsets[len(offsets) * part // count][0] for part in range(1, count)]
        pieces.append([text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)])
    vectors = model.encode([piece for parts in pieces for piece in parts], show_progress_bar=False)
    ends = np.cumsum([len(parts) for parts in pieces])
    return [part.mean(axis=0) for part in np.split(vectors, ends[:-1])]
