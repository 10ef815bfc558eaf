"""uqlm's black-box scorers on a replayed run, against our confidence in the same chosen replies.

uqlm needs transformers 4, so this runs in an environment of its own:

uv run --no-project --with uqlm --with "pyarrow<21" --with "torch<2.14" \
    python tests/benchmarks/uqlm_scores.py run/rows.jsonl
"""

import argparse
import json
import time

import numpy as np
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score
from uqlm import black_box

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="+")
arguments = parser.parse_args()

rows = [json.loads(line) for run in arguments.runs for line in open(run)]  # noqa: SIM115
rows = [row for row in rows if row["verdict"]["selected"] is not None]


def compare(name, score, rows, field="text"):
    chosen = [row["verdict"]["selected"] for row in rows]
    texts = [[path[field] or "" for path in row["verdict"]["paths"]] for row in rows]
    start = time.perf_counter()
    theirs = score(
        [replies[i] for replies, i in zip(texts, chosen, strict=True)],
        [replies[:i] + replies[i + 1 :] for replies, i in zip(texts, chosen, strict=True)],
    )
    seconds = time.perf_counter() - start
    right = [row["grades"][i]["right"] for row, i in zip(rows, chosen, strict=True)]
    ours = [row["verdict"]["agreement"] for row in rows]

    def lead(right, ours, theirs):
        return roc_auc_score(right, ours) - roc_auc_score(right, theirs)

    settings = {"paired": True, "vectorized": False, "n_resamples": 1000, "method": "percentile"}
    low, high = bootstrap((right, ours, np.array(theirs)), lead, **settings).confidence_interval
    print(
        f"{name}, {len(rows)} rows, {1000 * seconds / len(rows):.1f} ms each: "
        f"{roc_auc_score(right, theirs):.3f}; "
        f"ours {roc_auc_score(right, ours):.3f}, a lead of {low:+.3f} to {high:+.3f}",
        flush=True,
    )


compare("exact match", black_box.MatchScorer().evaluate, rows)
compare("exact match on the letters that we read", black_box.MatchScorer().evaluate, rows, "answer")
compare("cosine", black_box.CosineScorer().evaluate, rows)

# Its default model is a large one. This one, which we use too, has its labels the other way round.
judge = black_box.ConsistencyScorer("MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli", nli_batch_size=4)
judge.nli.model.float().classifier.register_forward_hook(lambda _, __, logits: logits.flip(-1))
for name in ("noncontradiction", "entailment"):
    compare(name, lambda *replies, name=name: judge.evaluate(*replies)[name], rows[::5])
