"""The server on loopback against the same model in process, and its memory over many requests.

python tests/benchmarks/serving.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import asyncio
import itertools
import pathlib
import sys
import tempfile
import time

import numpy as np
import psutil
from scipy import stats
from speed import endless_copy, question

from routing_core import NoisyCoconut

sys.path.append(str(pathlib.Path(__file__).parents[1] / "support"))
import servers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--soak", type=int, default=500, help="short requests, over which memory is watched")
arguments = parser.parse_args()


async def load(model, clients, requests):
    """Requests a second, and the seconds that each took."""
    numbers, times = iter(range(requests)), []

    async def client():
        for n in numbers:
            start = time.perf_counter()
            await model.agenerate(question(n // 16, n % 16), seed=n)
            times.append(time.perf_counter() - start)

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return requests / (time.perf_counter() - start), times


async def main(folder, url, process):
    local, served = (
        NoisyCoconut(**where, max_new_tokens=arguments.tokens)
        for where in ({"model": folder}, {"base_url": url})
    )
    for model in (local, served):
        await load(model, 1, 1)
    for clients, requests, rounds in ((1, 1, 40), (8, 8, 12), (32, 32, 12)):
        # In turn, so that a change in the machine's speed falls on both.
        runs = []
        for way in itertools.islice(itertools.cycle((1, -1)), rounds):
            runs.append([await load(model, clients, requests) for model in (local, served)[::way]][::way])
        costs = [ours / theirs - 1 for (ours, _), (theirs, _) in runs]
        low, high = stats.ttest_1samp(costs, 0).confidence_interval()
        rate = np.median([rate for _, (rate, _) in runs])
        p50, p99 = np.percentile([each for _, (_, times) in runs for each in times], [50, 99])
        print(
            f"{clients} clients: {rate:.2f} a second, p50 {p50:.2f} s, p99 {p99:.2f} s, "
            f"overhead {np.mean(costs):+.1%} ({low:+.1%} to {high:+.1%})",
            flush=True,
        )
    brief = NoisyCoconut(base_url=url, max_new_tokens=2, latent_steps=1)
    for done in range(100, arguments.soak + 1, 100):
        await load(brief, 8, 100)
        print(f"after {done} more: {psutil.Process(process.pid).memory_info().rss >> 20} MB", flush=True)


with tempfile.TemporaryDirectory() as folder:
    endless_copy(arguments.model, pathlib.Path(folder))
    with servers.in_process("routing_core", "serve", "--model", folder) as (url, process, _):
        asyncio.run(main(folder, url, process))
