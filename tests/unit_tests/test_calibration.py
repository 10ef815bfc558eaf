import json
import pathlib

import numpy as np
import pytest

from langchain_routing import ChatRouting, get_verdict
from llama_index_routing import RoutingLLM
from llama_index_routing import get_verdict as get_response_verdict
from routing_core import CalibrationError, Calibrator, Verdict, vote
from scripted import chat, llm

LEVELS = [vote(["1"] * votes + list("6789")[: 5 - votes], min_confidence=0) for votes in range(1, 6)]
SHARES = np.array([0.1, 0.1, 0.15, 0.2, 0.45])
ERRORS = np.array([0.8, 0.55, 0.25, 0.08, 0.01])
STORED = pathlib.Path(__file__).parent / "stored"


def draw(seed, rows):
    rng = np.random.default_rng(seed)
    levels = rng.choice(5, size=rows, p=SHARES)
    return [LEVELS[level] for level in levels], rng.random(rows) > ERRORS[levels]


@pytest.mark.filterwarnings("ignore:.*cannot certify")
@pytest.mark.parametrize("max_error", [0.03, 0.05, 0.07])
def test_the_guarantee_holds_without_abstaining_on_everything(max_error):
    # Accepting two levels errs 3.2% of the time and three 7.3%, so two of these targets are near misses.
    broken, coverage = [], []
    for seed in range(150):
        calibrator = Calibrator.fit(*draw(seed, 1000), max_error=max_error, delta=0.1)
        kept = SHARES * [calibrator.accepts(level) for level in LEVELS]
        broken.append(kept @ ERRORS > max_error * kept.sum())
        coverage.append(kept.sum())
    assert np.mean(broken) <= 0.1
    assert np.mean(coverage) > 0.3


@pytest.mark.filterwarnings("ignore:.*cannot certify")
def test_the_guarantee_holds_when_the_signals_are_noise():
    rng, certified = np.random.default_rng(0), []
    for _ in range(100):
        rows = [LEVELS[4].model_copy(update={"logprob": value}) for value in rng.normal(size=300)]
        certified.append(Calibrator.fit(rows, rng.random(300) > 0.11, max_error=0.1).certified)
    assert np.mean(certified) <= 0.1


def test_probabilities_follow_the_true_rates():
    calibrator = Calibrator.fit(*draw(0, 9000))
    assert [calibrator.probability(level) for level in LEVELS] == pytest.approx(1 - ERRORS, abs=0.08)


def test_too_few_rows_certify_nothing_and_name_the_best_rate():
    rows = [LEVELS[4]] * 20, [True] * 20
    with pytest.warns(UserWarning, match="best they can certify is 16.2%"):
        calibrator = Calibrator.fit(*rows)
    assert not calibrator.certified
    assert not calibrator.accepts(LEVELS[4])
    assert Calibrator.fit(*rows, max_error=calibrator.best_error).accepts(LEVELS[4])


def test_it_accepts_nothing_weaker_than_it_saw_or_already_withheld():
    calibrator = Calibrator.fit([LEVELS[4]] * 200, [True] * 200)
    assert [calibrator.accepts(level) for level in LEVELS] == [False] * 4 + [True]
    assert not calibrator.accepts(LEVELS[4].abstaining("unsupported"))


def test_it_survives_a_file_and_serves_every_model_class(tmp_path):
    calibrator = Calibrator.fit(*draw(0, 2000))
    calibrator.save(path := tmp_path / "calibrator.json")
    assert Calibrator.load(path) == calibrator
    sure = get_verdict(ChatRouting(llm=chat("1"), k=5, calibrator=path).invoke("Which?"))
    assert (sure.calibrated, sure.abstained, sure.confidence) == (
        True,
        False,
        calibrator.probability(LEVELS[4]),
    )
    unsure = get_response_verdict(
        RoutingLLM(llm=llm(*"11123"), k=5, calibrator=calibrator).complete("Which?")
    )
    assert unsure.reason == "uncertain"


def test_it_refuses_other_settings_before_any_call():
    fitted = [get_verdict(ChatRouting(llm=chat("1", temperature=0.7)).invoke("Which?"))] * 200
    calibrator, hotter = Calibrator.fit(fitted, [True] * 200), chat("1", temperature=1.0)
    with pytest.raises(CalibrationError, match=r"temperature=0.7, not 1.0"):
        ChatRouting(llm=hotter, calibrator=calibrator).invoke("Which?")
    assert not hotter.script.calls
    with pytest.raises(CalibrationError, match="k=3, not 5"):
        calibrator.accepts(LEVELS[4])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "needs a label"),
        ((LEVELS, [True]), "5 verdicts and 1 labels"),
        ((LEVELS[:1], ["no"]), "not True or False"),
        ((LEVELS[:1], [True], 5), "between 0 and 1"),
        (([LEVELS[0], vote(["1"])], [True, True]), "mix settings"),
    ],
)
def test_bad_rows_are_named(arguments, message):
    with pytest.raises(CalibrationError, match=message):
        Calibrator.fit(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:50], "Cannot read"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version"),
        (lambda text: "[]", "not a version 1 calibrator"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    (tmp_path / "c.json").write_text(change((STORED / "calibrator_v1.json").read_text()))
    with pytest.raises(CalibrationError, match=message):
        Calibrator.load(tmp_path / "c.json")


def test_files_in_released_formats_open_whole():
    stored = json.loads((STORED / "verdict_v1.json").read_text())
    verdict = Verdict.model_validate(stored)
    assert verdict.to_dict().items() >= stored.items()
    assert Calibrator.load(STORED / "calibrator_v1.json").accepts(verdict)
