import asyncio
import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import tiny
from routing_core import ModelLoadError, NoisyCoconut, PromptError, PromptTooLongError
from routing_core.conversation import Request
from routing_core.local.prompts import encode
from routing_core.local.tools import with_tool_calls
from routing_core.sample import Sample, ToolCall

MODEL = tiny.model()
TOOL = {
    "name": "f",
    "parameters": {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]},
}


def coconut(model=MODEL, **options):
    return NoisyCoconut(
        model, **{"tokenizer": tiny.tokenizer(), "max_new_tokens": 8, "answer": "span", **options}
    )


def test_a_seed_repeats_a_verdict_and_leaves_global_state_alone():
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, second, other = (coconut().generate("Hello", seed=seed) for seed in (1, 1, 2))
    assert first == second != other
    assert (first.k, first.distinct, first.method) == (5, 5, "noisy_coconut")
    assert first.diversity > 0
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_loaded_model_is_left_unchanged():
    model = tiny.model().to(torch.bfloat16).train()
    weights, layout = copy.deepcopy(model.state_dict()), repr(model)
    coconut(model, preset="paper").generate("Hello")
    assert (model.training, repr(model), len(tiny.tokenizer())) == (True, layout, 258)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_a_model_that_is_trained_further_gives_new_answers():
    model = tiny.model()
    before = coconut(model).generate("Hello", seed=0)
    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert coconut(model).generate("Hello", seed=0).paths != before.paths


def test_a_folder_loads_as_the_model_that_was_saved(tmp_path):
    MODEL.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    saved = NoisyCoconut(tmp_path, max_new_tokens=8).generate("Hello", seed=0)
    assert [p.text for p in saved.paths] == [p.text for p in coconut().generate("Hello", seed=0).paths]


def test_routing_splits_its_budget_and_scores_hidden_states():
    verdict = coconut(method="routing", token_budget=14, select="medoid").generate("Hello", seed=0)
    assert (verdict.k, verdict.usage.output_tokens, verdict.abstained, verdict.diversity) == (
        3,
        12,
        False,
        None,
    )
    assert verdict.selected == np.argmax([path.score for path in verdict.paths])


def test_concurrent_callers_get_their_own_verdicts():
    def ask(n):
        return [path.text for path in coconut().generate(f"Question {n}", seed=n).paths]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(16))) == [ask(n) for n in range(16)]


async def test_cancelling_frees_the_model():
    endless = tiny.model(max_position_embeddings=10**6, vocab_size=20_000)
    task = asyncio.create_task(
        coconut(endless, max_new_tokens=10**5, temperature=50, k=32).agenerate("Hello")
    )
    await asyncio.sleep(0.3)
    task.cancel()
    assert (await asyncio.wait_for(coconut(endless).agenerate("Hello"), 60)).k == 5


def test_a_timeout_ends_the_paths():
    with pytest.raises(TimeoutError, match="timeout=1e-09"):
        coconut(timeout=1e-9).generate("Hello")


def test_latents_end_the_last_turn_even_if_it_is_a_tool_result():
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": ""},
        {"role": "tool", "content": "42"},
    ]
    prompt = encode(tiny.tokenizer(), Request.of(messages), "user")
    assert tiny.tokenizer().decode(prompt.before).endswith("<|start|>tool\n42")
    assert tiny.tokenizer().decode(prompt.after).endswith("<|end|>\n<|start|>assistant\n")


@pytest.mark.parametrize(("template", "ends"), [(tiny.TEMPLATE, 1), (None, 0)])
def test_control_tokens_in_a_prompt_stay_text(template, ends):
    tokenizer = tiny.tokenizer(template)
    prompt = encode(tokenizer, Request.of("a <|end|> {{ b }}"), None)
    assert (prompt.before + prompt.after).count(tokenizer.eos_token_id) == ends
    assert "a <|end|> {{ b }}" in tokenizer.decode(prompt.before)


@pytest.mark.parametrize("prompt", ["Once", "Q: Why?\nA:", [{"role": "user", "content": "Hi"}]])
def test_a_base_model_needs_no_template(prompt):
    assert coconut(tokenizer=tiny.tokenizer(None)).generate(prompt, seed=0).usage.output_tokens > 5


def test_even_a_random_model_meets_a_schema():
    schema = {"type": "object", "properties": {"a": {"enum": ["é", 2]}}, "required": ["a"]}
    verdict = coconut(max_new_tokens=40, answer="auto").generate("Hello", seed=0, schema=schema)
    assert all(json.loads(path.text) in ({"a": "é"}, {"a": 2}) for path in verdict.paths)


def test_even_a_random_model_makes_a_forced_call():
    tokenizer = tiny.tokenizer("{{ tools }}" + tiny.TEMPLATE)
    inner = {"$defs": {"B": {"type": "boolean"}}, "properties": {"x": {"$ref": "#/$defs/B"}}}
    tools = [{"name": "g"}, {**TOOL, "parameters": {**TOOL["parameters"], **inner}}]
    verdict = coconut(tokenizer=tokenizer, max_new_tokens=60).generate(
        "Hi", seed=0, tools=tools, tool_choice="f"
    )
    assert all(
        p.tool_calls[0] in [{"name": "f", "arguments": {"x": x}} for x in (True, False)]
        for p in verdict.paths
    )


@pytest.mark.parametrize(
    "text",
    [
        '<think>hm</think><tool_call>\n{"name": "f", "arguments": {"x": true}}\n</tool_call>',
        '{"name": "f", "parameters": {"x": true}}',
        '<|python_tag|>{"name": "f", "parameters": {"x": true}}',
        '[TOOL_CALLS][{"name": "f", "arguments": {"x": true}}]',
        '[TOOL_CALLS]f[ARGS]{"x": true}',
        '<|channel|>analysis<|message|>hm<|channel|>commentary to=functions.f json<|message|>{"x": true}',
    ],
)
def test_each_familys_tool_calls_are_read(text):
    sample = with_tool_calls(Sample(text), Request.of("Hi", tools=[TOOL]))
    assert (sample.text, sample.tool_calls) == ("", (ToolCall("f", {"x": True}),))


def test_a_malformed_tool_call_spoils_its_path():
    assert (
        with_tool_calls(Sample('<tool_call>{"name": '), Request.of("Hi", tools=[TOOL])).finish_reason
        == "error"
    )


def test_the_reply_ends_at_the_context_window_and_says_so():
    verdict = coconut(max_new_tokens=500).generate("x" * 480, seed=0)
    assert "length" in {path.finish_reason for path in verdict.paths}
    assert verdict.usage.input_tokens + 8 + verdict.usage.output_tokens / 5 <= 512


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: coconut().generate(" \n"), PromptError, "empty"),
        (lambda: coconut().generate([]), PromptError, "empty"),
        (lambda: coconut().generate([{"role": "robot", "content": "x"}]), PromptError, "role 'robot'"),
        (lambda: coconut().generate("x" * 600), PromptTooLongError, "512-token"),
        (lambda: coconut().generate("Hi", tools=[TOOL]), PromptError, "template ignores them"),
        (lambda: coconut().generate("Hi", tools=[TOOL], tool_choice="g"), PromptError, "not among the tools"),
        (lambda: coconut().generate("Hi", schema={"type": "nonsense"}), PromptError, "JSON Schema"),
        (lambda: coconut(k=0), ValueError, "k\n"),
        (lambda: coconut(noise_scale=-1), ValueError, "noise_scale"),
        (lambda: coconut(temperature=0, latent_steps=0), ValueError, "all paths are the same"),
        (lambda: coconut(feedback="raw", feedback_layer=9).generate("Hi"), ModelLoadError, "2 layers"),
        (lambda: coconut(device="tpu9").generate("Hi"), ModelLoadError, "not a device"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("kind", "message"), [("t5", "encoder-decoder"), ("bert", "an encoder;")])
def test_a_model_of_the_wrong_kind_is_refused(tmp_path, kind, message):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=message):
        NoisyCoconut(tmp_path).generate("Hi")


def test_a_repositorys_code_does_not_run_unasked(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    )
    with pytest.raises(ModelLoadError, match="custom code"):
        NoisyCoconut(tmp_path).generate("Hi")
    assert not (tmp_path / "ran").exists()


def test_greedy_noisy_paths_come_with_a_warning():
    with pytest.warns(UserWarning, match="overstates the confidence"):
        coconut(temperature=0).generate("Hello")
