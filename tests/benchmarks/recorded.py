"""Replays recorded replies to multiple-choice questions: reading, early stopping and adaptive sampling.

python tests/benchmarks/recorded.py gpt4_mcqa.jsonl gpt35_mcqa.jsonl
"""

import argparse
import string

import numpy as np
from runs import read_rows
from sklearn.metrics import roc_auc_score

from routing_core.options import PathOptions
from routing_core.poll import Poll
from routing_core.sample import Sample

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "files", nargs="+", help="JSON Lines with question, choices, answer, samples, source_preds"
)
arguments = parser.parse_args()


def prompt(row):
    options = [
        f"{letter}. {text}" for letter, text in zip(string.ascii_uppercase, row["choices"], strict=False)
    ]
    return "\n".join([row["question"], *options])


def replay(row, **options):
    poll = Poll(PathOptions(k=10, select="vote", **options), prompt(row), "routing", {})
    while indices := poll.next_paths():
        for index in indices:
            if not poll.settled():
                poll.add(index, Sample(row["samples"][index]))
    return poll.close().verdict


for file in arguments.files:
    rows = read_rows(file)
    whole = [replay(row) for row in rows]
    read = [
        path.answer == theirs
        for row, verdict in zip(rows, whole, strict=True)
        for path, theirs in zip(verdict.paths, row["source_preds"], strict=True)
        if theirs in list(string.ascii_uppercase[: len(row["choices"])])
    ]
    right = [verdict.answer == row["answer"] for verdict, row in zip(whole, rows, strict=True)]
    auroc = roc_auc_score(right, [verdict.confidence for verdict in whole])
    print(f"{file}: {np.mean(read):.4f} of {len(read)} read as the authors did; AUROC {auroc:.3f}")
    for options in ({}, {"early_stop": True}, {"adaptive": True}):
        verdicts = [replay(row, **options) for row in rows]
        accuracy = np.mean(
            [verdict.answer == row["answer"] for verdict, row in zip(verdicts, rows, strict=True)]
        )
        print(f"  {options}: accuracy {accuracy:.4f}, {np.mean([v.paths_run for v in verdicts]):.2f} samples")
