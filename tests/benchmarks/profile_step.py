"""Where the time of five paths goes.

python tests/benchmarks/profile_step.py ibm-granite/granite-4.0-350m
"""

import collections
import itertools
import pathlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from speed import endless_copy, question, rag

from routing_core import NoisyCoconut
from routing_core.local import kernels, packed, paths
from routing_core.local.loading import load

spent = collections.Counter()


def clocked(name, function):
    def call(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent[name] += time.perf_counter() - start
        return result

    return call


pack_half = kernels._pack_half
kernels._pack_half = lambda *arguments: clocked("matrix products", pack_half(*arguments))
packed.Pass.attend = clocked("attention", packed.Pass.attend)
paths.sample_tokens = clocked("sampling", paths.sample_tokens)

with tempfile.TemporaryDirectory() as folder:
    endless_copy(sys.argv[1], pathlib.Path(folder))
    model = NoisyCoconut(folder, max_new_tokens=96)
    model.generate(question(0))
    loaded = load(model.options)
    engine = loaded.scheduler().engine
    drafting = engine.cheap_rows
    for name, rows in itertools.product(("short", "rag"), (drafting, 0)):
        engine.cheap_rows, prompts = (
            rows,
            [question(n) if name == "short" else rag(n, loaded.tokenizer) for n in (1, 2, 3)],
        )
        engine.prefixes.clear()
        spent.clear()
        for prompt in prompts:
            clocked("in all", model.generate)(prompt, 0)
        print(
            name,
            "with" if rows else "without",
            "drafts",
            {part: round(seconds / 3, 2) for part, seconds in spent.items()},
        )
    engine.cheap_rows = drafting
    spent.clear()
    with ThreadPoolExecutor(16) as pool:
        clocked("in all", lambda: list(pool.map(model.generate, [question(4, n) for n in range(16)])))()
    print("16 at once", {part: round(seconds, 2) for part, seconds in spent.items()})
