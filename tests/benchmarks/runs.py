"""What the benchmarks share."""

import json
import pathlib
import re

from routing_core import Verdict

GRANITE = "ibm-granite/granite-4.0-350m"


def read_rows(path):
    return [json.loads(line) for line in pathlib.Path(path).read_text().splitlines()]


def verdicts_for(rows, ask, path):
    """Saves each verdict as it comes, and asks only for those that the file lacks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for index in range(len(read_rows(path)), len(rows)):
            print(ask(rows[index], index).model_dump_json(), file=file, flush=True)
    return [Verdict.model_validate(row) for row in read_rows(path)[: len(rows)]]


def holds_answer(text, row):
    """SQuAD's normalisation, but a sentence need only contain an accepted span."""

    def normal(text):
        words = re.sub(r"[^\w ]", " ", text.lower()).split()
        return f" {' '.join(word for word in words if word not in ('a', 'an', 'the'))} "

    return any(normal(answer) in normal(text) for answer in row["answers"])
