"""Five paths against one `generate` reply, on random weights in Qwen2.5-7B's shape. It downloads nothing.

python tests/benchmarks/gpu.py
"""

import argparse
import pathlib
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from routing_core import NoisyCoconut

sys.path.append(str(pathlib.Path(__file__).parents[1] / "support"))
import tiny

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--layers", type=int, default=28)
parser.add_argument("--tokens", type=int, default=96)
parser.add_argument("--prompt", type=int, nargs="+", default=[80, 1500], help="lengths in tokens")
given = parser.parse_args()

sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
with torch.device(given.device):
    config = Qwen2Config(**sizes, vocab_size=152064, num_hidden_layers=given.layers)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # A trained model's nucleus is a few tokens. Flat logits would time a sort of the whole vocabulary.
    model.lm_head.weight.data *= 6
tokenizer = tiny.tokenizer()
ours = NoisyCoconut(model, tokenizer=tokenizer, max_new_tokens=given.tokens, answer="span")


def five_paths(text):
    assert ours.generate(text, seed=0).usage.output_tokens == 5 * given.tokens


def one_reply(text):
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], return_tensors="pt")
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.95}
    model.generate(**ids.to(model.device), **sampling, max_new_tokens=given.tokens).cpu()


for length in given.prompt:
    seconds = {five_paths: [], one_reply: []}
    for run in range(4):
        for call, times in seconds.items():
            start = time.perf_counter()
            call(f"{run}" + "x" * length)
            times.append(time.perf_counter() - start)
    five, one = (statistics.median(times[1:]) for times in seconds.values())
    print(
        f"{length} tokens of prompt: five paths {five:.2f} s, one reply {one:.2f} s, ratio {five / one:.2f}"
    )
