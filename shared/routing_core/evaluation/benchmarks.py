"""The papers' benchmarks: where they are on the hub, and the layouts that they are published in."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from routing_core.errors import EvaluationError
from routing_core.evaluation.rows import LETTERS
from routing_core.extras import require

HUB = {
    "gsm8k": ("openai/gsm8k", "main", "test"),
    "gsm-symbolic": ("apple/GSM-Symbolic", "main", "test"),
    "mmlu": ("cais/mmlu", "all", "test"),
    "mmlu-pro": ("TIGER-Lab/MMLU-Pro", None, "test"),
    "squad": ("rajpurkar/squad", None, "validation"),
    "squad-v2": ("rajpurkar/squad_v2", None, "validation"),
    "hotpotqa": ("hotpotqa/hotpot_qa", "distractor", "validation"),
    "strategyqa": ("ChilleD/StrategyQA", None, "test"),
    "multichallenge": ("ScaleAI/MultiChallenge", None, "test"),
}
MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]


def from_hub(name: str) -> Iterable[Any] | None:
    """A benchmark's records in a fixed random order, so that any limit is a fair sample; None if unknown."""
    found = {key.replace("-", ""): place for key, place in HUB.items()}.get(re.sub("[-_ ]", "", name.lower()))
    if found is None:
        return None
    require("datasets", "eval")
    import datasets

    try:
        records: Iterable[Any] = datasets.load_dataset(found[0], found[1], split=found[2]).shuffle(seed=0)
    except (OSError, ValueError) as error:
        raise EvaluationError(
            f"Cannot fetch {found[0]} from the hub; give the path of its published file instead. {error}"
        ) from error
    return records


def is_mmlu_table(table: list[list[str]]) -> bool:
    """MMLU's files have no header."""
    return bool(table) and all(len(row) == 6 and row[5].strip() in tuple("ABCD") for row in table)


def in_our_layout(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The questions in one record of a published layout. Any other record is left as it is."""
    if "paragraphs" in record:  # SQuAD
        for paragraph in record["paragraphs"]:
            for asked in paragraph["qas"]:
                yield from in_our_layout({**asked, "context": paragraph["context"]})
        return
    ids = [record[name] for name in ("id", "_id", "qid", "question_id") if name in record]
    ours = {**record, "id": ids[0] if ids else None}
    answer, answers, context = record.get("answer"), record.get("answers"), record.get("context")
    if "target_question" in record:  # MultiChallenge
        *history, last = _by_row(record["conversation"])
        ours |= {"question": last["content"], "history": history, "rubric": record["target_question"]}
        ours["answer"] = record["pass_criteria"].lower()
    elif "body" in record and "equation" in record:  # SVAMP
        body = record["body"].strip()
        ours["question"] = f"{body}{'' if body.endswith(('.', ',', '?')) else '.'} {record['question']}"
    elif isinstance(answer, str) and (final := re.search(r"(?:^|\s)#### *(\S+)\s*\Z", answer)):  # GSM8K
        ours["answer"] = final[1]
    elif "subject" in record and "choices" in record and type(answer) is int:  # MMLU on the hub
        ours["answer"] = LETTERS[answer]
    elif isinstance(answers, dict) or (
        isinstance(answers, list) and answers and isinstance(answers[0], dict)
    ):
        ours["answers"] = [span["text"] for span in _by_row(answers)]
    elif "supporting_facts" in record and not isinstance(context, str | None):  # HotpotQA
        pages = (
            zip(context["title"], context["sentences"], strict=True) if isinstance(context, dict) else context
        )
        ours["context"] = [f"{title}: {''.join(sentences)}" for title, sentences in pages]
    yield ours


def _by_row(items: Any) -> list[Any]:
    """The hub stores a list of objects as an object of lists."""
    if not isinstance(items, dict):
        return list(items)
    return [dict(zip(items, values, strict=True)) for values in zip(*items.values(), strict=True)]
