"""The time that drafts save on replies of their natural length, asked one by one.

python tests/benchmarks/drafts.py ibm-granite/granite-4.0-350m svamp.jsonl
"""

import argparse
import collections
import time

from runs import read_rows

from routing_core import NoisyCoconut
from routing_core.local.loading import load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("questions", help="JSON Lines with question")
parser.add_argument("--limit", type=int, default=16)
given = parser.parse_args()

model = NoisyCoconut(given.model, answer="number")
model.generate("Hello")
engine = load(model.options).scheduler().engine
settings, seconds, same = (engine.cheap_rows, 0), collections.Counter(), 0
for seed, row in enumerate(read_rows(given.questions)[: given.limit]):
    texts = set()
    for engine.cheap_rows in settings:
        engine.prefixes.clear()
        start = time.perf_counter()
        texts.add(tuple(path.text for path in model.generate(row["question"], seed).paths))
        seconds[engine.cheap_rows] += time.perf_counter() - start
    same += len(texts) == 1
drafted, plain = (seconds[rows] for rows in settings)
print(
    f"{drafted:.1f} s with drafts, {plain:.1f} s without: {plain / drafted:.2f}x; {same} gave the same paths"
)
