import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import servers
import tiny
from real import GRANITE, MINILM, SMOL
from routing_core import NoisyCoconut, Verdict, route, vote
from routing_core.cli import main
from routing_core.embedding import embed
from routing_core.local.loading import load

REFUNDS = "What is the refund policy?"
LEAFLET = " ".join(f"Section {n} of the leaflet covers storage and handling." for n in range(300))


@pytest.mark.parametrize(
    ("question", "replies", "votes"),
    [
        (REFUNDS, ["You can return items within 30 days.", "Items may be returned within thirty days."], 2),
        (REFUNDS, ["You can return items within 30 days.", "You can return items within 60 days."], 1),
        (REFUNDS, ["Items are refunded in full.", "Items are exchanged for store credit only."], 1),
        ("What happened?", ["The dog chased the postman.", "The postman chased the dog."], 1),
        ("What happened?", ["The dog chased the postman.", "The postman was chased by the dog."], 2),
        (
            "Which city hosted?",
            ["The games were in Paris in 1924.", "The games were in Chamonix in 1924."],
            1,
        ),
        ("What is the capital of Peru?", ["The capital of Peru is Lima. It is on the coast.", "Lima."], 2),
        (
            "What is the capital of Peru?",
            ["The capital of Peru is Lima. No, sorry, it is Cusco.", "Lima."],
            1,
        ),
        ("Summarise it.", [f"{LEAFLET} The drug is {end} for children." for end in ("safe", "dangerous")], 1),
        (
            "Summarise it.",
            [f"{LEAFLET} {end}" for end in ("Children must avoid it.", "It must be avoided by children.")],
            2,
        ),
        ("Что сказано?", ["Это лекарство безопасно для детей.", "Это лекарство опасно для детей."], 1),
    ],
    ids=range(11),
)
def test_free_text_agrees_by_meaning(question, replies, votes):
    assert vote(replies, question).votes == votes


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("Ana Ruiz", None),
        ("It was designed by Ana Ruiz.", None),
        ("Tom Hale", "unsupported"),
        ("Ana Ruiz. She won a prize for it.", "unsupported"),
    ],
)
def test_support_comes_from_the_sources(reply, reason):
    sources = ["Tom Hale was the mayor in 1950.", "The bridge, designed by Ana Ruiz, opened in 1932."]
    verdict = vote([reply] * 3, "Who designed the bridge?", sources=sources)
    assert verdict.reason == reason
    assert reason or verdict.evidence[0].source == 1


def test_routing_passes_over_the_outlier():
    assert route(
        ["Bananas are yellow.", "The moon orbits the Earth.", "Earth has one moon."], answer="span"
    ).selected


def test_a_long_reply_is_embedded_with_its_conclusion():
    first, second = embed([f"{LEAFLET[:3000]} {end}" for end in ("Approve it.", "Zebras gallop.")], MINILM)
    assert not np.allclose(first, second, atol=1e-3)


def test_the_default_answers_and_abstains_on_a_real_model():
    model = NoisyCoconut(GRANITE, max_new_tokens=80)
    known = model.generate("What is 6 times 7?", seed=0)
    assert (known.answer, known.abstained) == ("42", False)
    assert model.generate("What is 7919 times 6841? Give only the number.", seed=0).abstained


def test_early_stopping_and_adaptive_sampling_spend_less():
    whole, adaptive = (
        NoisyCoconut(GRANITE, 9, adaptive=flag).generate("What is 6 times 7?", seed=0)
        for flag in (False, True)
    )
    early = NoisyCoconut(GRANITE, 9, early_stop=True).generate("What is 6 times 7?", seed=0)
    assert whole.answer == early.answer == adaptive.answer
    assert max(early.paths_run, adaptive.paths_run) < whole.paths_run


@pytest.mark.parametrize("name", [GRANITE, SMOL])
def test_logits_match_transformers_in_float32(name):
    ids = AutoTokenizer.from_pretrained(name).encode(LEAFLET[:900])

    def work(_, decoder):
        yield from decoder.feed(torch.tensor([(yield from decoder.read(ids[:-1]))]))
        decoder.fork(5)
        return (yield from decoder.feed(torch.tensor([ids[-1:]] * 5))).logits

    logits = tiny.run(load(NoisyCoconut(name).options).scheduler(), work).result()
    with torch.inference_mode():
        expected = AutoModelForCausalLM.from_pretrained(name, dtype="float32")(torch.tensor([ids])).logits[
            :, -1
        ]
    torch.testing.assert_close(logits, expected.expand(5, -1), atol=1e-3, rtol=0)


def test_the_published_recipe_runs():
    verdict = NoisyCoconut(SMOL, preset="paper", max_new_tokens=5, answer="span").generate(
        "What is 2 + 2?", seed=0
    )
    assert (verdict.settings["feedback"], verdict.diversity > 0) == ("raw", True)


def test_the_command_prints_only_the_verdict_as_json_and_needs_no_hub_once_cached():
    command = [
        sys.executable,
        "-m",
        "routing_core",
        "ask",
        "What is 6 times 7?",
        "--json",
        "--seed",
        "0",
        "--k",
        "3",
    ]
    load(NoisyCoconut(GRANITE).options).scheduler()
    no_hub = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{servers.free_port()}"}
    ran = subprocess.run(command, capture_output=True, check=True, env=no_hub)
    assert b"Retrying" not in ran.stderr
    verdict = Verdict.model_validate(json.loads(ran.stdout))
    assert (verdict.answer, verdict.k) == ("42", 3)


def test_the_command_shows_the_answer_and_each_path(capsys):
    assert main(["ask", "What is 6 times 7?", "--method", "routing", "--seed", "0"]) == 0
    shown = capsys.readouterr().out
    assert "Confidence: 100% (3 of 3 paths agree" in shown
    assert shown.count("42") >= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "empty"),
        (["Hi", "--k", "0"], "--k"),
        (["Hi", "--model", "./no/such/folder"], "Cannot load"),
        (["Hi", "--model", "google-t5/t5-small"], "encoder-decoder"),
        (["word " * 9000, "--model", SMOL], "context window"),
        (["Hi", "--calibrator", "missing.json"], "Cannot read the calibrator"),
    ],
    ids=range(6),
)
def test_the_command_gives_one_clear_error(capsys, arguments, message):
    assert main(["ask", *arguments]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
