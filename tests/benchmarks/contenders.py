"""The product and its peers, each behind `ask(messages, tokens)`. All sample at 0.7 and top-p 0.95."""

import asyncio
import functools
import os
from typing import ClassVar

K = 5
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.95}


class Contender:
    slow = short_only = False
    many: ClassVar[dict] = {}


class Ours(Contender):
    def __init__(self, folder):
        from langchain_routing import ChatNoisyCoconut

        self.model = ChatNoisyCoconut(model=folder)
        self.many = {
            "one by one": lambda prompts, tokens: [self.ask(prompt, tokens) for prompt in prompts],
            "batch": lambda prompts, tokens: self.model.batch(prompts, max_new_tokens=tokens),
            "ainvoke": lambda prompts, tokens: asyncio.run(self._gather(prompts, tokens)),
        }

    def ask(self, messages, tokens):
        reply = self.model.invoke(messages, max_new_tokens=tokens)
        assert reply.usage_metadata["output_tokens"] == K * tokens

    async def _gather(self, prompts, tokens):
        await asyncio.gather(*(self.model.ainvoke(prompt, max_new_tokens=tokens) for prompt in prompts))


class HuggingFace(Contender):
    """`replies` separate calls, which is how uqlm samples."""

    def __init__(self, folder, replies):
        from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

        self.model = ChatHuggingFace(llm=HuggingFacePipeline.from_model_id(folder, "text-generation"))
        self.replies = replies
        self.slow = self.short_only = replies > 1

    def ask(self, messages, tokens):
        for _ in range(self.replies):
            self.model.invoke(messages, pipeline_kwargs={**SAMPLING, "max_new_tokens": tokens})


class Generate(Contender):
    slow = True

    def __init__(self, folder, dtype):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.short_only = dtype == "float32"
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def ask(self, messages, tokens):
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = self.model.generate(
            **inputs.to(self.model.device), **SAMPLING, max_new_tokens=tokens, num_return_sequences=K
        )
        assert output.cpu().shape == (K, inputs["input_ids"].shape[1] + tokens)


class LlamaCpp(Contender):
    """Five sequences on one shared prompt, with flash attention and its own default top-k of 40."""

    def __init__(self, folder):
        import llama_cpp as lib
        from transformers import AutoTokenizer

        self.lib, self.tokenizer = lib, AutoTokenizer.from_pretrained(folder)
        self._quiet = lib.llama_log_callback(lambda *_: None)
        lib.llama_log_set(self._quiet, None)
        lib.llama_backend_init()
        model = lib.llama_model_load_from_file(
            f"{folder}/f16.gguf".encode(), lib.llama_model_default_params()
        )
        settings = lib.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified, settings.flash_attn_type = 2560, K, True, 1
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        self.context, self.batch = (
            lib.llama_init_from_model(model, settings),
            lib.llama_batch_init(2048, 0, K),
        )
        self.sampler = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        for stage in (
            lib.llama_sampler_init_top_k(40),
            lib.llama_sampler_init_temp(0.7),
            lib.llama_sampler_init_top_p(0.95, 1),
            lib.llama_sampler_init_dist(0),
        ):
            lib.llama_sampler_chain_add(self.sampler, stage)

    def ask(self, messages, tokens):
        lib = self.lib
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        lib.llama_memory_clear(lib.llama_get_memory(self.context), False)
        self._decode([(token, at, range(K), at == len(ids) - 1) for at, token in enumerate(ids)])
        replies = [[lib.llama_sampler_sample(self.sampler, self.context, len(ids) - 1)] for _ in range(K)]
        for at in range(len(ids), len(ids) + tokens - 1):
            self._decode([(reply[-1], at, [row], True) for row, reply in enumerate(replies)])
            for row, reply in enumerate(replies):
                reply.append(lib.llama_sampler_sample(self.sampler, self.context, row))
        return self.tokenizer.batch_decode(replies)

    def _decode(self, entries):
        batch = self.batch
        batch.n_tokens = len(entries)
        for i, (token, position, sequences, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, position, len(sequences)
            batch.logits[i] = wanted
            for j, sequence in enumerate(sequences):
                batch.seq_id[i][j] = sequence
        assert self.lib.llama_decode(self.context, batch) == 0


def write_gguf(folder):
    """A Llama or dense Granite checkpoint in F16. It is fed token ids, so it needs no vocabulary."""
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    config, tensors = model.config, {}
    is_granite = config.model_type.startswith("granite")
    file = gguf.GGUFWriter(f"{folder}/f16.gguf", "granite" if is_granite else "llama")
    sizes = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }
    if is_granite:
        sizes |= {"logit_scale": config.logits_scaling, "residual_scale": config.residual_multiplier}
        sizes |= {
            "embedding_scale": config.embedding_multiplier,
            "attention_scale": config.attention_multiplier,
        }
    for name, value in sizes.items():
        getattr(file, f"add_{name}")(value)
    for name, weight in model.named_parameters():
        if "input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), weight.chunk(2), strict=True):
                tensors[name.replace("shared_mlp.input_linear", f"mlp.{part}")] = half
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's rotary embedding pairs neighbours, where transformers' pairs the halves of a head.
            width = config.hidden_size // config.num_attention_heads
            tensors[name] = weight.view(-1, 2, width // 2, config.hidden_size).swapaxes(1, 2).flatten(0, 2)
        else:
            tensors[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = weight
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in tensors.items():
        stored = weight.detach().float().numpy().astype("float16" if weight.ndim == 2 else "float32")
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


ALL = {
    "ours": Ours,
    "one reply": functools.partial(HuggingFace, replies=1),
    "five replies": functools.partial(HuggingFace, replies=K),
    "generate, bf16": functools.partial(Generate, dtype="bfloat16"),
    "generate, fp32": functools.partial(Generate, dtype="float32"),
    "llama.cpp": LlamaCpp,
}
