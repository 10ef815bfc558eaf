"""The batched, cached loop against a naive one, written from the paper's equations."""

import itertools
import math
import string

import numpy as np
import pytest
import torch

import tiny
from routing_core import NoisyCoconut
from routing_core.conversation import Request
from routing_core.local import latent
from routing_core.local.loading import load
from routing_core.local.prompts import encode
from routing_core.local.sampling import sample_tokens

QUESTION = "What is 2 + 2?"
TOKENS = tiny.tokenizer().batch_decode([[index] for index in range(258)])
NOT_FILLERS = [i for i, text in enumerate(TOKENS) if not (text in set(string.punctuation) or text.isspace())]
RECIPES = {
    "default": {},
    "decay": {"noise_schedule": "decay", "noise_unit": "absolute"},
    "adaptive": {"noise_schedule": "adaptive", "feedback": "raw", "feedback_layer": -1},
    "first layer": {"feedback": "raw", "feedback_layer": 1},
    "paper": {"preset": "paper", "feedback_layer": -1},
}


def naive_path(model, prompt, options, stream):
    """One path, with a whole uncached pass for each step. Returns the inputs so far and the noisy states."""
    embed = model.get_input_embeddings()
    table = embed(torch.arange(model.config.vocab_size))
    marker = [table.mean(0, keepdim=True)] if options.markers else []
    inputs, states, mean_norm = torch.cat([table[prompt.before], *marker]), [], None
    for t in range(options.latent_steps):
        output = model(inputs_embeds=inputs[None], output_hidden_states=True, use_cache=False)
        h = output.hidden_states[options.feedback_layer or -1][0, -1]
        sigma = options.noise_scale * math.exp(-options.noise_decay * t)
        if options.noise_schedule == "adaptive":
            mean_norm = h.norm() if t == 0 else 0.9 * mean_norm + 0.1 * h.norm()
            sigma *= h.norm() / mean_norm
        if t == 0 or options.noise_schedule != "first":
            noise = torch.tensor(stream.standard_normal(len(h))).float()
            h = h + sigma * (noise * h.norm() / noise.norm() if options.noise_unit == "relative" else noise)
        states.append(h)
        if options.feedback == "soft":
            logits = model.lm_head(h) / getattr(model.config, "logits_scaling", 1)
            if cap := getattr(model.config, "final_logit_softcapping", None):
                logits = cap * torch.tanh(logits / cap)
            logits[NOT_FILLERS] = -math.inf
            h = logits.softmax(-1) @ table
        inputs = torch.cat([inputs, h[None]])
    return torch.cat([inputs, *marker, table[prompt.after]]), torch.stack(states)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@torch.inference_mode()
def test_the_fast_loop_matches_the_equations(architecture, recipe):
    model = tiny.model(architecture)
    options = NoisyCoconut(model, tokenizer=tiny.tokenizer(), latent_steps=4, **RECIPES[recipe]).options
    prompt = encode(tiny.tokenizer(), Request.of(QUESTION), options.placement)

    def work(_, decoder):
        branched = yield from latent.branch(
            decoder, prompt, options, [np.random.default_rng(i) for i in range(3)]
        )
        decoder.keep([0, 2])
        return *branched, (yield from decoder.feed(torch.tensor([[7], [9]])))

    step, trajectories, later = tiny.run(load(options).scheduler(), work).result()

    paths = [naive_path(model, prompt, options, np.random.default_rng(i)) for i in range(3)]
    close = {"atol": 2e-3, "rtol": 2e-3}
    for row, (inputs, states) in enumerate(paths):
        torch.testing.assert_close(trajectories[:, row], states, **close)
        torch.testing.assert_close(step.logits[row], model(inputs_embeds=inputs[None]).logits[0, -1], **close)
    for row, (path, token) in enumerate([(0, 7), (2, 9)]):
        inputs = torch.cat([paths[path][0], model.get_input_embeddings()(torch.tensor([token]))])
        torch.testing.assert_close(
            later.logits[row], model(inputs_embeds=inputs[None]).logits[0, -1], **close
        )
    distances = [(a[1] - b[1]).norm(dim=-1).mean() for a, b in itertools.combinations(paths, 2)]
    assert latent.diversity(trajectories.numpy()) == pytest.approx(float(np.mean(distances)), rel=1e-2)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_without_latents_equals_generate(architecture):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    plain = NoisyCoconut(model, 1, tokenizer=tokenizer, latent_steps=0, temperature=0, max_new_tokens=30)
    verdict = plain.generate(QUESTION)
    assert verdict.paths[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert verdict.usage.output_tokens == len(expected)


@pytest.mark.parametrize("top_p", [0.5, 0.95, 1.0])
def test_sampling_draws_from_the_nucleus_in_proportion(top_p):
    logits = torch.linspace(6, 0, 300)
    chances = (logits / 0.7).softmax(-1)
    chances[chances.cumsum(0) - chances >= top_p] = 0
    drawn = sample_tokens(logits.expand(20_000, -1), 0.7, top_p, [np.random.default_rng(0)] * 20_000)
    shares = np.bincount(drawn, minlength=300) / 20_000
    assert shares == pytest.approx((chances / chances.sum()).numpy(), abs=0.006)
    assert not shares[chances.numpy() == 0].any()
