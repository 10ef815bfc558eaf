import asyncio
import json
import pathlib
import random
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import tiny
from langchain_routing import ChatRouting, with_routing
from llama_index_routing import RoutingLLM
from routing_core import Calibrator, EvaluationError, NoisyCoconut, route, vote
from routing_core.cli import main
from routing_core.evaluation import aevaluate, calibrate, evaluate, metrics
from routing_core.evaluation.grading import grade
from routing_core.evaluation.picks import pick
from routing_core.evaluation.rows import to_row
from routing_core.evaluation.store import read_records
from routing_core.options import RoutingOptions
from scripted import chat, llm

SUMS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(6)]
QUICK = {"chain_of_thought": False, "concurrency": 1}


def recorded(count):
    rng = random.Random(0)
    skills = [rng.choice([0.3, 0.97]) for _ in range(count)]
    samples = [[str(7 if rng.random() < skill else rng.randrange(4)) for _ in range(5)] for skill in skills]
    return [{"question": f"How many in box {n}?", "answer": 7, "samples": s} for n, s in enumerate(samples)]


class Adder:
    """Right but for 3 + 1, and broken on the questions in `broken`."""

    model_name = "adder"

    def __init__(self, broken=(), error=RuntimeError, **options):
        self.options, self.asked = RoutingOptions(select="vote", **options), []
        self._broken, self._error = broken, error

    async def averdict(self, messages, **_):
        self.asked.append(n := int(messages[-1]["content"].split()[2]))
        if n in self._broken:
            raise self._error("down")
        return vote([str(n + 1 + (n == 3))] * 3, min_confidence=0)


@pytest.mark.parametrize(
    ("row", "reply", "right"),
    [
        ({"answer": "1,250"}, "It is $1250.00", True),
        ({"answer": 18}, "First 18 are sold, so the answer is 20.", False),
        ({"answer": 18}, "180", False),
        ({"answer": "TRUE", "question": "Is it?"}, "Yes, it is.", True),
        ({"answer": "no", "question": "Is it?"}, "Yes, there is no doubt.", False),
        ({"answer": "the Hague", "question": "Where?"}, "It sits in The Hague.", True),
        ({"answer": "Rome", "question": "Where?"}, "It is not Rome but Milan.", False),
        ({"answer": "art", "question": "Who?"}, "A party.", False),
        ({"answer": "1932", "question": "When?", "context": "C"}, "It opened in 1932 after 8 years.", True),
        ({"answer": "", "context": "C"}, "I don't know.", True),
        ({"answer": "", "context": "C"}, "7", False),
        ({"answer": "1.5", "context": "C", "question": "What?"}, "The rate is 15 percent a year.", False),
        ({"answer": "5 km", "question": "How far?"}, "It is 5 miles.", False),
        ({"answer": "2 hours", "question": "How long?"}, "It takes 120 minutes.", True),
        ({"answer": "B", "choices": ["x", "y"]}, "The answer is (B).", True),
        ({"answer": '{"a": 1}', "question": "JSON?"}, '{"a":1.0}', True),
    ],
)
def test_grading(row, reply, right):
    row = to_row({"question": "How many?", **row}, 1)
    assert grade(row, vote([reply], row.prompt()).paths[0]).right is right


def test_spans_get_squads_measures():
    row = to_row({"question": "Who?", "answer": "Ana Ruiz"}, 1)
    marks = grade(row, vote(["The architect Ana Ruiz"], "Who?").paths[0])
    assert (marks.exact, marks.f1) == (False, pytest.approx(0.8))


@pytest.mark.parametrize("seed", range(30))
def test_picks_are_what_the_core_would_choose_from_that_many_paths(seed):
    rng = np.random.default_rng(seed)
    texts = [rng.choice(["", "I don't know.", f"{rng.integers(3)}" + "." * (n % 2)]) for n in range(5)]
    vectors = {text: rng.normal(size=3) for text in texts}
    picks, _ = pick(vote(texts, "How many?"), vectors)
    for name, select in {"vote": "vote", "cosine": "medoid", "dot": "dot", "consensus": "consensus"}.items():
        for k in range(1, 6):
            chosen = route(texts[:k], "How many?", lambda texts: [vectors[t] for t in texts], select)
            assert picks[name][k] == chosen.selected


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    score = rng.integers(6, size=60) / 5
    right = (rng.random(60) < score) * 1.0
    assert metrics.auroc(right, score) == pytest.approx(roc_auc_score(right, score))
    orders = [np.argsort(-score - rng.random(60) / 100) for _ in range(2000)]
    area = np.mean([(np.cumsum(1 - right[order]) / np.arange(1, 61)).mean() for order in orders])
    assert metrics.risk_coverage_area(right, score) == pytest.approx(area, abs=0.003)
    gaps = sum(abs(right[score == s].mean() - s) * np.mean(score == s) for s in set(score))
    assert metrics.calibration_error(right, score) == pytest.approx(gaps)
    sums = np.ones(60), score, right, score * score, score * right
    assert metrics.correlation(*sums) == pytest.approx(np.corrcoef(score, right)[0, 1])


def test_a_sigmoid_is_recovered():
    noise = np.array([0, 0.1, 0.5, 1, 2, 5, 20])
    fit = metrics.fit_sigmoid(noise, 0.1 + 0.6 / (1 + (noise / 1.5) ** 2))
    assert (fit.top, fit.floor, fit.midpoint, fit.r_squared) == pytest.approx((0.7, 0.1, 1.5, 1), abs=0.01)
    assert (
        metrics.fit_sigmoid(np.array([0, 0.2, 1, 5, 25]), np.array([0.5, 0.492, 0.492, 0.483, 0.458])) is None
    )


def test_a_replay_reports_and_calibrates_from_the_command(tmp_path, capsys):
    rows = recorded(400)
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert (
        main(["eval", str(tmp_path / "rows.json"), "--out", str(tmp_path), "--select", "vote", "--json"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    right = {name: method["accuracy"]["value"] for name, method in report["methods"].items()}
    assert right["single pass"] == np.mean([row["samples"][0] == "7" for row in rows])
    assert right["random pick"] == pytest.approx(np.mean([row["samples"].count("7") / 5 for row in rows]))
    assert right["self-consistency"] == np.mean([vote(row["samples"]).answer == "7" for row in rows])
    assert report["thresholds"]["5"]["rows"] == sum(len(set(row["samples"])) == 1 for row in rows)
    kinds = report["methods"]["self-consistency"]
    assert kinds["variance_errors"]["value"] + kinds["systematic_errors"]["value"] == pytest.approx(
        1 - right["self-consistency"]
    )

    file = tmp_path / "calibrator.json"
    assert main(["calibrate", str(tmp_path), "--out", str(file)]) == 0
    assert f"{Calibrator.load(file).coverage:.1%}" in capsys.readouterr().out
    assert not vote(["7"] * 5, calibrator=file).abstained
    before = file.read_text()
    assert main(["calibrate", str(tmp_path), "--out", str(file), "--max-error", "0.001"]) == 1
    assert ("the best they can" in capsys.readouterr().err, file.read_text()) == (True, before)


def test_failed_rows_stay_in_the_denominator_and_are_tried_again(tmp_path):
    report = evaluate(SUMS, Adder(broken=[1]), out=tmp_path, **QUICK)
    assert (report.failed, report.errors) == (1, {"RuntimeError: down": 1})
    assert (report.methods["self-consistency"].accuracy.value, report.thresholds[1].rows) == (4 / 6, 5)
    assert evaluate(SUMS, again := Adder(), out=tmp_path, **QUICK).failed == 0
    assert (again.asked, len(read_records(tmp_path)[1])) == ([1], 6)


def test_a_model_that_always_fails_ends_the_run(tmp_path):
    with pytest.raises(EvaluationError, match=r"Every question has failed.*down"):
        evaluate(SUMS * 10, model := Adder(broken=range(6)), out=tmp_path, **QUICK)
    assert len(model.asked) == 8


@pytest.mark.parametrize("torn", [0, 1, 50])
def test_a_run_resumes_with_nothing_lost_or_doubled(tmp_path, torn):
    with pytest.raises(asyncio.CancelledError):
        evaluate(SUMS, Adder(broken=[4], error=asyncio.CancelledError), out=tmp_path, **QUICK)
    file = tmp_path / "rows.jsonl"
    file.write_bytes(file.read_bytes()[: -torn or None])
    resumed = evaluate(SUMS, model := Adder(), out=tmp_path, **QUICK)
    assert model.asked == ([3, 4, 5] if torn > 1 else [4, 5])
    assert [record.index for record in read_records(tmp_path)[1]] == list(range(6))
    assert resumed == evaluate(SUMS, Adder(), out=tmp_path / "whole", **QUICK)


def test_a_run_grows_but_is_not_mixed(tmp_path):
    evaluate(SUMS, Adder(), out=tmp_path, limit=3, **QUICK)
    before = (tmp_path / "rows.jsonl").read_text()
    with pytest.raises(EvaluationError, match="k=3, not 5"):
        evaluate(SUMS, Adder(k=5), out=tmp_path, **QUICK)
    with pytest.raises(EvaluationError, match="Question 1 is not the one"):
        evaluate(SUMS[::-1], Adder(), out=tmp_path, **QUICK)
    assert evaluate(SUMS, Adder(), out=tmp_path, **QUICK).rows == 6
    assert evaluate(SUMS, Adder(), out=tmp_path, limit=2, **QUICK).rows == 2
    assert (tmp_path / "rows.jsonl").read_text().startswith(before)
    assert len(read_records(tmp_path)[1]) == 6


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(EvaluationError, match="not from a run"):
        evaluate(SUMS, Adder(), out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


async def test_two_runs_cannot_share_a_folder(tmp_path):
    results = await asyncio.gather(
        *(aevaluate(SUMS, Adder(), out=tmp_path) for _ in "ab"), return_exceptions=True
    )
    assert (results[0].rows, "Another evaluation" in str(results[1])) == (6, True)


def test_a_models_text_stays_text_in_the_page(tmp_path):
    hostile = "</pre><script>alert(1)</script>{{ 7 * 7 }}"
    rows = [{"id": hostile, "question": f"Say {hostile}", "answer": "<b>x", "samples": [hostile] * 2}]
    evaluate(rows, out=tmp_path, select="vote")
    page = (tmp_path / "report.html").read_text()
    assert ("<script" in page, "<b>x" in page) == (False, False)
    assert page.count("&lt;script&gt;alert(1)&lt;/script&gt;{{ 7 * 7 }}") >= 4


@pytest.mark.parametrize(
    "model",
    [
        lambda **options: ChatRouting(llm=chat("1"), **options),
        lambda **options: with_routing(chat("1"), **options),
        lambda **options: RoutingLLM(llm=llm("1"), **options),
    ],
)
def test_each_wrapper_can_be_evaluated(tmp_path, model):
    report = evaluate(SUMS, model(select="vote", min_confidence=1), out=tmp_path)
    assert (report.failed, report.k, report.methods["chain of thought"].accuracy.value) == (0, 3, 1 / 6)


def test_a_noise_sweep_runs_each_scale(tmp_path):
    model = NoisyCoconut(tiny.model(), 2, tokenizer=tiny.tokenizer(), max_new_tokens=3, select="vote")
    report = evaluate(SUMS[:2], model, out=tmp_path, plain=True, noise_scales=[0, 5])
    assert (list(report.variations), report.truncated.value) == (
        ["main", "plain sampling", "noise 0", "noise 5"],
        1,
    )
    settings = {record.arm: record.verdict.settings for record in read_records(tmp_path)[1]}
    assert (settings["noise 5"]["noise_scale"], settings["plain sampling"]["latent_steps"]) == (5, 0)


def test_a_judge_grades_by_rubric(tmp_path):
    turns = [{"role": "user", "content": "Greet me."}]
    rows = [{"CONVERSATION": turns, "TARGET_QUESTION": "Is it polite?", "PASS_CRITERIA": "YES"}]
    model = ChatRouting(llm=chat("Hello"), select="vote")
    with pytest.raises(EvaluationError, match="needs a judge"):
        evaluate(rows, model, out=tmp_path)
    for ruling, right in (("Yes.", 1), ("No.", 0)):
        report = evaluate(rows, model, out=tmp_path / ruling, judge=ChatRouting(llm=chat(ruling), k=1))
        assert report.methods["single pass"].accuracy.value == right


def test_a_stored_run_of_version_1_opens_whole(tmp_path):
    stored = pathlib.Path(__file__).parent / "stored/run_v1"
    lines = (stored / "rows.jsonl").read_text().splitlines()
    assert [record.model_dump(mode="json") for record in read_records(stored)[1]] == list(
        map(json.loads, lines)
    )
    folder = shutil.copytree(stored, tmp_path / "run")
    assert evaluate(SUMS, model := Adder(), out=folder, **QUICK).rows == 6
    assert (model.asked, calibrate(folder, 0.9).rows) == ([2, 3, 4, 5], 6)
