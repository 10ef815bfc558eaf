"""A LlamaIndex engine over SQuAD v2 passages, with and without ConfidenceQueryEngine.

python tests/benchmarks/rag.py squad_v2.jsonl out
"""

import argparse
import pathlib

import numpy as np
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.huggingface import HuggingFaceEmbedding
from runs import GRANITE, holds_answer, read_rows, verdicts_for

from llama_index_routing import ConfidenceQueryEngine, NoisyCoconutLLM, get_verdict

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", help="JSON Lines with question, context and answers")
parser.add_argument("out", type=pathlib.Path)
parser.add_argument("--indexed", type=int, default=120, help="the first rows, whose passages are indexed")
parser.add_argument("--absent", type=int, default=30, help="the next rows, whose passages are not")
arguments = parser.parse_args()
everything = read_rows(arguments.questions)
rows = everything[: arguments.indexed]
passages = dict.fromkeys(row["context"] for row in rows)
rows += [row for row in everything if row["context"] not in passages][: arguments.absent]

embedder = HuggingFaceEmbedding("sentence-transformers/all-MiniLM-L6-v2")
index = VectorStoreIndex.from_documents([Document(text=text) for text in passages], embed_model=embedder)


def ask(row, seed):
    # With no thresholds every verdict gets its signals, so one run gives each policy's figures.
    llm = NoisyCoconutLLM(model=GRANITE, min_confidence=0, max_new_tokens=128, seed=seed)
    engine = ConfidenceQueryEngine(index.as_query_engine(llm=llm), min_confidence=0, min_support=0)
    return get_verdict(engine.query(row["question"]))


verdicts = verdicts_for(rows, ask, arguments.out / "rag.jsonl")
right = np.array([holds_answer(v.text, row) for v, row in zip(verdicts, rows, strict=True)])
agreement = np.array([verdict.agreement for verdict in verdicts])
support = np.array([verdict.support or 0 for verdict in verdicts])
indexed = np.arange(len(rows)) < arguments.indexed
answerable = np.array([bool(row["answers"]) for row in rows])
kinds = {"covered": indexed & answerable, "unanswerable": indexed & ~answerable, "absent": ~indexed}


def show(name, answered, right):
    shares = ", ".join(f"{kind} {answered[among].sum()}/{among.sum()}" for kind, among in kinds.items())
    print(f"{name}: coverage {answered.mean():.3f}, error {1 - right[answered].mean():.3f}; answers {shares}")


first = [verdict.paths[0] for verdict in verdicts]
show(
    "One path",
    np.array([path.finish_reason != "refusal" for path in first]),
    np.array([holds_answer(path.text, row) for path, row in zip(first, rows, strict=True)]),
)
show("A majority", agreement > 0.5, right)
for lowest in (0.5, 0.9):
    accepted = (agreement > 0.5) & (support >= lowest)
    show(f"A majority, and support of {lowest}", accepted, right)
    # Agreement has few levels, so matching a coverage takes a random part of one level.
    rng = np.random.default_rng(0)
    orders = (np.argsort(-agreement - rng.random(len(rows)) / 100) for _ in range(1000))
    rival = np.mean([1 - right[order[: accepted.sum()]].mean() for order in orders])
    print(f"  agreement alone at that coverage: error {rival:.3f}")
