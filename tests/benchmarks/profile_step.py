"""Where the time of five paths goes.

python tests/benchmarks/profile_step.py ibm-granite/granite-4.0-350m
"""

import collections
import pathlib
import sys
import tempfile
import time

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
    for name, prompt in (("short", question(1)), ("rag", rag(2, load(model.options).tokenizer))):
        spent.clear()
        clocked("in all", model.generate)(prompt)
        print(name, {part: round(seconds, 2) for part, seconds in spent.items()})
