import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import langchain_routing
import llama_index_routing
import routing_core
from routing_core import Verdict, route, vote
from routing_core.options import PathOptions
from routing_core.poll import Poll
from routing_core.sample import Sample, ToolCall
from scripted import containment


@pytest.mark.parametrize(
    ("answers", "level", "abstained"),
    [
        ("11111", "unanimous", False),
        ("11112", "strong_majority", False),
        ("11122", "moderate_majority", False),
        ("11234", "minimal_plurality", True),
        ("11223", "split", True),
        ("12345", "split", True),
        ("1122", "split", True),
    ],
)
def test_the_papers_levels_and_its_majority_rule(answers, level, abstained):
    verdict = vote(list(answers))
    assert (verdict.level, verdict.abstained, verdict.answer) == (level, abstained, "1")


@pytest.mark.parametrize("needed", [2, 3, 4, 5])
@pytest.mark.parametrize("votes", [2, 3, 4, 5])
def test_thresholds_from_two_to_five_of_five(votes, needed):
    replies = ["1"] * votes + list("789")[: 5 - votes]
    assert vote(replies, min_confidence=needed / 5).abstained == (votes < needed)


def test_a_tie_passes_no_threshold():
    assert vote(list("11223"), min_confidence=0.4).reason == "disagreement"


def test_paths_that_cast_no_vote_still_count():
    verdict = vote(["7", "7", "", "I don't know", " "])
    assert (verdict.votes, verdict.k, verdict.confidence, verdict.abstained) == (2, 5, 0.4, True)


def test_routing_returns_the_refusal_when_most_paths_refuse():
    verdict = route(["I don't know.", "7", "I don't know."], select="consensus")
    assert (verdict.text, verdict.confidence, verdict.abstained) == ("I don't know.", 0, False)


@pytest.mark.parametrize("select", ["medoid", "dot"])
@pytest.mark.parametrize("seed", range(10))
def test_route_is_algorithm_one(seed, select):
    vectors = np.random.default_rng(seed).normal(size=(6, 4))
    rows = vectors / np.linalg.norm(vectors, axis=1)[:, None] if select == "medoid" else vectors
    scores = [sum(rows[i] @ rows[j] for j in range(6) if j != i) for i in range(6)]
    verdict = route(list("012345"), embedder=lambda texts: vectors[list(map(int, texts))], select=select)
    assert verdict.selected == np.argmax(scores)
    assert [path.score for path in verdict.paths] == pytest.approx(scores)
    assert (verdict.abstained, verdict.confidence) == (False, 1 / 6)


def test_the_earliest_path_wins_a_tie():
    assert route(["2", "1"], embedder=lambda texts: [[1, 0.3], [0.2, 1]]).selected == 0


def test_consensus_takes_the_medoid_of_the_largest_group():
    places = {"9": [1, 1], "Answer: 5": [1, 0], "5": [1, 0.2], "5.0": [1, 0.3], "8": [1, 1.1]}
    verdict = route(places, embedder=lambda texts: [places[text] for text in texts], select="consensus")
    assert (verdict.text, verdict.confidence) == ("5", 0.6)


def test_random_selection_follows_its_seed():
    picks = [
        [route(list("1234"), select="random", seed=seed).selected for seed in range(20)] for _ in range(2)
    ]
    assert picks[0] == picks[1]
    assert set(picks[0]) == {0, 1, 2, 3}


def poll(samples, **options):
    counting = Poll(PathOptions(k=len(samples), select="vote", **options), None, "test", {}, majority=True)
    while indices := counting.next_paths():
        for index in indices:
            if not counting.settled():
                counting.add(index, samples[index])
    return counting.close().verdict


def test_parallel_tool_calls_agree_in_any_order():
    a, b = ToolCall("f", {"x": 1, "y": 2}), ToolCall("g", {})
    calls = [(a, b), (b, ToolCall("f", {"y": 2.0, "x": 1})), (a, b, b), (a,)]
    assert poll([Sample(tool_calls=made) for made in calls]).votes == 2


def test_cut_off_paths_cast_no_vote():
    verdict = poll([Sample("Answer: 1", finish_reason="length")] * 3)
    assert (verdict.votes, verdict.reason) == (0, "no_answer")
    assert "max_new_tokens" in verdict.explain()


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["1", "1", "2", "3", "", "No idea."]), min_size=1, max_size=9),
    st.sampled_from([None, 0.0, 0.3, 0.8, 1.0]),
)
def test_early_stopping_never_changes_the_decision(replies, threshold):
    samples = [Sample(reply) for reply in replies]
    whole, early = (poll(samples, early_stop=stop, min_confidence=threshold) for stop in (False, True))
    assert early.abstained == whole.abstained
    assert early.abstained or early.answer == whole.answer
    assert early.paths_run <= whole.paths_run == len(replies)


def test_adaptive_sampling_adds_paths_only_on_disagreement():
    assert poll([Sample("1")] * 10, adaptive=True).k == 3
    assert poll([Sample(text) for text in "1211111111"], adaptive=True).k == 5


def test_support_names_the_passage_and_has_its_own_reasons():
    sources = ["Cats purr.", "The shop opens on Monday."]
    check = {"question": "When does the shop open?", "entailer": containment}
    good = vote(["The shop opens on Monday."], sources=sources, **check)
    assert (good.abstained, good.support, good.evidence[0].source) == (False, 1, 1)
    mixed = vote(["The shop opens on Monday. Parking is free."], sources=sources, **check)
    assert (mixed.reason, [item.support for item in mixed.evidence]) == ("unsupported", [1, 0])
    assert vote(["Monday"], sources=[], **check).reason == "no_sources"


def test_a_verdict_is_frozen_and_survives_json():
    verdict = vote(["1", "1", "2"])
    assert Verdict.model_validate(json.loads(json.dumps(verdict.to_dict()))) == verdict
    with pytest.raises(ValidationError, match="frozen"):
        verdict.abstained = True


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vote([]), "empty"),
        (lambda: vote("abc"), "list of strings"),
        (lambda: vote(["a", None]), "list of strings"),
        (lambda: vote(["a"], min_confidense=0.5), "Did you mean 'min_confidence'"),
        (lambda: vote(["a"], min_confidence=80), "min_confidence"),
        (lambda: route(["a", "b"], select="best"), "select"),
        (lambda: route(["a", "b"], embedder=lambda texts: [[1.0]]), "vector for each text"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_public_names():
    errors = {name for name in routing_core.__all__ if name.endswith("Error")}
    assert set(routing_core.__all__) - errors == {"Calibrator", "NoisyCoconut", "Verdict", "route", "vote"}
    shared = {"AbstentionError", "NoisyCoconutLLM", "get_verdict", "__version__"}
    ours = {"ChatRouting", "ChatNoisyCoconut", "ConfidenceGate", "ConfidenceMiddleware", "with_routing"}
    assert set(langchain_routing.__all__) == shared | ours
    assert set(llama_index_routing.__all__) == shared | {
        "RoutingLLM",
        "ConfidenceQueryEngine",
        "ConfidenceEvaluator",
    }


def test_importing_and_voting_load_no_torch():
    program = (
        "import sys, langchain_routing, llama_index_routing, routing_core\n"
        "routing_core.vote(['Paris', 'Lyon', 'It is Paris.'], 'Which city?')\n"
        "langchain_routing.ChatNoisyCoconut(model='a/b'), llama_index_routing.NoisyCoconutLLM(model='a/b')\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
