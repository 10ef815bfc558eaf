"""NoisyCoconut against plain sampling, and the finer score, on word problems with numeric answers.

python tests/benchmarks/arithmetic.py svamp.jsonl out
"""

import argparse
import pathlib
import warnings

import numpy as np
from runs import GRANITE, read_rows, verdicts_for
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score

from routing_core import Calibrator, NoisyCoconut

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", help="JSON Lines with question and answer")
parser.add_argument("out", type=pathlib.Path)
parser.add_argument("--compare", type=int, default=100, help="the first rows, which both methods answer")
parser.add_argument("--score", type=int, default=300, help="the first rows, on which the score is tested")
arguments = parser.parse_args()
rows = read_rows(arguments.questions)


def run(name, rows, **options):
    model = NoisyCoconut(GRANITE, min_confidence=0, **options)
    verdicts = verdicts_for(
        rows, lambda row, seed: model.generate(row["question"], seed), arguments.out / name
    )
    pairs = list(zip(verdicts, rows, strict=True))
    paths = np.array([np.mean([path.answer == row["answer"] for path in v.paths]) for v, row in pairs])
    return verdicts, paths, np.array([v.answer == row["answer"] for v, row in pairs])


def interval(statistic, *data):
    low, high = bootstrap(
        data, statistic, paired=True, vectorized=False, n_resamples=1000, rng=0
    ).confidence_interval
    return f"{statistic(*data):.3f} ({low:.3f} to {high:.3f})"


ours, our_paths, our_votes = run("default.jsonl", rows[: arguments.compare])
_, plain_paths, plain_votes = run("plain.jsonl", rows[: arguments.compare], latent_steps=0)
for count in sorted({min(60, arguments.compare), arguments.compare}):
    print(
        f"First {count}: a path is right {our_paths[:count].mean():.3f}, a plain one {plain_paths[:count].mean():.3f}"
    )
    print(f"  difference {interval(np.mean, (our_paths - plain_paths)[:count])}")
    print(
        f"  the vote is right {our_votes[:count].mean():.3f}, the plain vote {plain_votes[:count].mean():.3f}"
    )
    for level in ("unanimous", "split"):
        right = [ok for verdict, ok in zip(ours[:count], our_votes, strict=False) if verdict.level == level]
        print(f"  {level}: {sum(right)} of {len(right)} right", flush=True)

verdicts, _, right = run("default.jsonl", rows)
for votes in range(5, -1, -1):
    chosen = right[[round(verdict.agreement * 5) == votes for verdict in verdicts]]
    print(f"{votes} of 5 agree: {chosen.sum()} of {len(chosen)} right")
with warnings.catch_warnings(action="ignore"):
    calibrator = Calibrator.fit(verdicts[arguments.score :], right[arguments.score :])
    tested, labels = verdicts[: arguments.score], right[: arguments.score]
    print("AUROC of the vote share", interval(roc_auc_score, labels, [v.agreement for v in tested]))
    print(
        "AUROC of the finer score",
        interval(roc_auc_score, labels, [calibrator.probability(v) for v in tested]),
    )
    for target in (0.05, 0.1, 0.15, 0.2):
        fitted = Calibrator.fit(verdicts, right, max_error=target)
        print(f"max_error={target}: coverage {fitted.coverage:.3f}, best_error {fitted.best_error:.3f}")
