"""Small random models in real architectures, and a tokenizer for them."""

import functools
from concurrent.futures import Future

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from routing_core.local.scheduler import Job

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mixtral": {"num_local_experts": 4},
    "gemma2": {"sliding_window": 8, "final_logit_softcapping": 5.0},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"embedding_multiplier": 12.0, "logits_scaling": 4.0, "attention_multiplier": 0.1},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
}


@functools.cache
def tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|end|>",
        extra_special_tokens=["<|start|>"],
        chat_template=template,
    )


def model(architecture="llama", **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    tokens = {"vocab_size": len(tokenizer()), "eos_token_id": tokenizer().eos_token_id, "bos_token_id": None}
    settings = {**sizes, **tokens, "pad_token_id": None, "initializer_range": 0.2}
    config = AutoConfig.for_model(
        architecture, **{**settings, **ARCHITECTURES.get(architecture, {}), **changes}
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()


def run(scheduler, work, paths=1, slots=1):
    """The future result of a generator that takes a network and a decoder."""
    result, values = Future(), []

    def keeping(*arguments):
        values.append((yield from work(*arguments)))

    def finish(done):
        return result.set_exception(done.exception()) if done.exception() else result.set_result(values[0])

    scheduler.submit(Job(keeping, paths, slots, lambda: None)).add_done_callback(finish)
    return result


def saved(folder, **changes):
    model(**changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
