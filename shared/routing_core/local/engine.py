"""A loaded network, with the fastest way to decode that serves its architecture and its device."""

from collections import Counter
from typing import Any

import psutil
import torch

from routing_core.local.arena import Prefixes
from routing_core.local.decoder import Decoder, PlainDecoder
from routing_core.local.fusing import SAME_INPUT, trim_operators
from routing_core.local.graphs import GraphedNetwork, can_graph
from routing_core.local.kernels import StoredEmbedding, pack_for_cpu
from routing_core.local.packed import PackedNetwork, can_pack, has_experts
from routing_core.local.packed_decoder import PackedDecoder
from routing_core.native import discard_pages

_PREFIX_BYTES_ON_CPU = 2**28
_CHEAP_ROWS_ON_CPU = 12


class Engine:
    """It changes `network`'s modules. `owns_weights` says that no one else has its weights either."""

    def __init__(self, network: Any, *, owns_weights: bool = False) -> None:
        self.network = network.eval()
        packs = can_pack(network)
        on_cpu = all(parameter.device.type == "cpu" for parameter in network.parameters())
        if on_cpu and not getattr(network, "is_quantized", False):
            _pack(network, known=packs, owns_weights=owns_weights)
        self.packed: PackedNetwork | None = None
        if packs:
            trim_operators(network)
            self.packed = GraphedNetwork(network) if can_graph(network) else PackedNetwork(network)

        # Each further row can wake another expert, and on a GPU a changing shape would undo its graphs.
        self.cheap_rows = _CHEAP_ROWS_ON_CPU if on_cpu and not has_experts(network) else 0
        device = network.get_input_embeddings().weight.device
        on_gpu = device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available // 2
        self.slots = free // 2 // (_numbers_per_token(network) * (network.dtype.itemsize if on_gpu else 4))
        """How many tokens the running requests may hold together."""
        self.prefixes = Prefixes(budget=free // 8 if on_gpu else min(free // 8, _PREFIX_BYTES_ON_CPU))

    def decoder(self) -> Decoder:
        if not self.packed:
            return PlainDecoder(self.network)
        return PackedDecoder(self.network, self.prefixes, self.cheap_rows)


def _pack(network: Any, *, known: bool, owns_weights: bool) -> None:
    uses = Counter(weight.data_ptr() for _, weight in network.named_parameters(remove_duplicate=False))

    def packed(weight: torch.Tensor) -> None:
        # A checkpoint is one mapped file, all of which stays in memory while any weight in it is alive.
        if known and owns_weights and uses[weight.data_ptr()] == 1 and weight.is_contiguous():
            discard_pages(weight.data_ptr(), weight.nbytes)

    if known and type(embedding := network.get_input_embeddings()) is torch.nn.Embedding:
        network.set_input_embeddings(StoredEmbedding(embedding.weight))
    pack_for_cpu(network, SAME_INPUT if known else (), packed)


def _numbers_per_token(network: Any) -> int:
    config = network.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or network.get_input_embeddings().weight.shape[1] // heads
    layers = getattr(config, "num_hidden_layers", 1)
    return int(2 * layers * (getattr(config, "num_key_value_heads", None) or heads) * width)
