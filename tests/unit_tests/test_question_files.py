import json

import pytest

from routing_core import EvaluationError
from routing_core.evaluation.files import read_rows

CLEAN = [("What is 1, plus 2?", ("3",)), ('Who said "hi"\nfirst?', ("Zoë",))]


def read(tmp_path, text, name="rows.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_rows(tmp_path / name)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("top", ["", "\ufeff", "Our questions, May\n\n", "sep=;\n"])
def test_a_table_reads_however_it_was_saved(tmp_path, top, separator, newline):
    body = ' Question ~ANSWER~\n"What is 1, plus 2?"~ 3 ~\n~~\n\n"Who said ""hi""\nfirst?"~Zoë'
    rows = read(tmp_path, (top + body.replace("~", separator)).replace("\n", newline))
    assert [(row.question, row.answers) for row in rows] == CLEAN


@pytest.mark.parametrize(
    "layout",
    [
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: "\ufeff" + json.dumps({"name": "ours", "data": rows}),
        lambda rows: "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    ],
)
def test_json_reads_in_any_layout(tmp_path, layout):
    text = layout([{"Question": CLEAN[0][0], "answer": 3}, {"question": CLEAN[1][0], "answer": "Zoë"}])
    assert [(row.question, row.answers) for row in read(tmp_path, text, "rows.txt")] == CLEAN


@pytest.mark.parametrize("answer", ["b", "B)", "blue", "B. Blue"])
@pytest.mark.parametrize(
    "cell", ['"[""Red"", ""Blue""]"', "\"['Red', 'Blue']\"", "Red | Blue", '"A) Red\nB) Blue"']
)
def test_choices_in_a_cell(tmp_path, cell, answer):
    [row] = read(tmp_path, f"question,choices,answer\nWhich?,{cell},{answer}")
    assert (row.prompt(), row.answers) == ("Which?\nA. Red\nB. Blue", ("B",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("question,answer\n", "no questions"),
        ("prompt,answer\nWhy?,x", "no header with 'question'"),
        ("question,answer,Answer\nWhy?,x,y", "two columns called 'answer'"),
        ("question,answer\nWhy?,x\n\nWho?,", "row 4: it has no answer"),
        ("question,answer\nOne, two?,x", "row 2: it has more cells"),
        ('question,answer\n"Why?,x\nWho?,y', "row 2: a quote"),
        ("question;answer\nHow much?;3,5", "row 2: the answer '3,5'"),
        ("question,choices,answer\nWhich?,x|y,1", "from 0 or from 1"),
        ("question,choices,answer\nWhich?,x,A", "1 choices"),
        ("question,choices,answer\nWhich type?,B|A|O,A", "letter and another's text"),
        ("question,answer\nWhy?,é".encode("cp1252"), "not UTF-8"),
        ('{"question": "Why?", "answer": "x"}\n{"question": ', "line 2: it is not valid JSON"),
        ('{"question": "Why?", "answer": "x"}\n\n{"answer": "x"}', "line 3: it has no question"),
        ('[{"question": "Why?", "answer": "x", "samples": [1]}]', "item 1: its samples"),
    ],
)
def test_an_unclear_file_names_the_row_and_the_cause(tmp_path, text, message):
    with pytest.raises(EvaluationError, match=message):
        read(tmp_path, text)


TURNS = [{"role": role, "content": "Q?"} for role in ("user", "assistant", "user")]
SPANS = {"id": "1", "question": "Q?", "answers": [{"text": "x", "answer_start": 0}]}
FACTS = {"question": "Q?", "answer": "x", "supporting_facts": []}


@pytest.mark.parametrize(
    ("record", "prompt", "answers"),
    [
        ({"question": "Q?", "answer": "Add them.\n#### 1,250"}, "Q?", ("1,250",)),
        ({"Body": "Ann has 2", "Question": "Q?", "Equation": "2", "Answer": 2.0}, "Ann has 2. Q?", ("2.0",)),
        ({"qid": "a", "question": "Q?", "answer": False, "facts": []}, "Q?", ("no",)),
        ({"question": "Q?", "options": ["x", "y"], "answer": "B"}, "Q?\nA. x\nB. y", ("B",)),
        ({"question": "Q?", "subject": "s", "choices": ["1", "2"], "answer": 1}, "Q?\nA. 1\nB. 2", ("B",)),
        ({"data": [{"paragraphs": [{"context": "C", "qas": [SPANS]}]}]}, "C\n\nQuestion: Q?", ("x",)),
        (
            {"question": "Q?", "context": "C", "answers": {"text": [], "answer_start": []}},
            "C\n\nQuestion: Q?",
            (),
        ),
        ({**FACTS, "context": [["T", ["a.", " b."]]]}, "T: a. b.\n\nQuestion: Q?", ("x",)),
        ({**FACTS, "context": {"title": ["T"], "sentences": [["a."]]}}, "T: a.\n\nQuestion: Q?", ("x",)),
        ({"CONVERSATION": TURNS, "TARGET_QUESTION": "Is it short?", "PASS_CRITERIA": "YES"}, "Q?", ("yes",)),
    ],
)
def test_the_benchmarks_layouts(tmp_path, record, prompt, answers):
    [row] = read(tmp_path, json.dumps(record), "rows.json")
    assert (row.prompt(), row.answers) == (prompt, answers)


def test_mmlus_table_has_no_header(tmp_path):
    [row] = read(tmp_path, "Which?,w,x,y,z,C\n")
    assert (row.choices, row.answers) == (tuple("wxyz"), ("C",))


def test_a_benchmarks_name_goes_to_the_hub(monkeypatch):
    import datasets

    asked = []
    rows = datasets.Dataset.from_list([{"question": f"Q{n}?", "answer": f"So.\n#### {n}"} for n in range(9)])
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: asked.append((*name, split)) or rows)
    assert all(row.question == f"Q{row.answers[0]}?" for row in read_rows("GSM8K", limit=3))
    assert asked == [("openai/gsm8k", "main", "test")]
    with pytest.raises(EvaluationError, match="neither a file nor one of the benchmarks"):
        read_rows("gsm9k")
