"""Choosing the next token of each path."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# The nucleus nearly always lies within this many tokens, which spares sorting the vocabulary.
_SHORTLIST = 64


def sample_tokens(
    logits: Tensor, temperature: float, top_p: float, streams: Sequence[np.random.Generator]
) -> Tensor:
    """Nucleus sampling. Row i takes one number from stream i, so no path depends on its neighbours."""
    if temperature == 0:
        return logits.argmax(-1)
    probabilities = torch.softmax(logits * (1 / temperature), dim=-1)
    vocabulary = logits.shape[-1]
    # Asking whether the shortlist is enough would make the host wait for a GPU.
    width = min(_SHORTLIST, vocabulary) if logits.is_cpu else vocabulary
    while True:
        top, ids = probabilities.topk(width)
        mass = top.cumsum(-1)
        if width == vocabulary or bool((mass[:, -1] >= top_p).all()):
            break
        width = min(width * 32, vocabulary)
    last = ((mass < top_p) & (top > 0)).sum(-1, keepdim=True).minimum((top > 0).sum(-1, keepdim=True) - 1)
    draws = torch.tensor([[stream.random()] for stream in streams], dtype=mass.dtype)
    draws = draws.to(mass.device, non_blocking=True)
    chosen = torch.searchsorted(mass, draws * mass.gather(1, last), right=True).minimum(last)
    return ids.gather(1, chosen)[:, 0]
