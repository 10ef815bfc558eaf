"""Shared passes, reused prefixes and graphs against transformers' own float32 logits."""

import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tiny
from routing_core import NoisyCoconut
from routing_core.local import graphs
from routing_core.local.arena import Arena, Prefixes
from routing_core.local.engine import Engine
from routing_core.local.loading import _sharing_weights, load
from routing_core.local.packed import FAMILIES
from routing_core.local.sampling import sample_tokens
from routing_core.local.scheduler import Scheduler

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SLIDING = {"sliding_window": 8}
CHANGES = {
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
    },
    "mistral": SLIDING,
    "mixtral": SLIDING,
    "phi3": {"partial_rotary_factor": 0.5, **SLIDING},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **SLIDING},
    "qwen2_moe": {"use_sliding_window": True, "shared_expert_intermediate_size": 16, **EXPERTS, **SLIDING},
    "qwen3_moe": EXPERTS,
    "smollm3": {"no_rope_layer_interval": 2},
}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]


def scheduler_for(model):
    return Scheduler(Engine(_sharing_weights(model)))


def with_random_norms(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def wander(seed, opening=(), paths=None, steps=12):
    """A random prompt, forked, fed random tokens and thinned out. Gives each path's tokens and logits."""
    rng = random.Random(seed)
    prompt = [*opening, *rng.choices(range(256), k=rng.choice([1, 30, 128, 129, 200]))]

    def work(_, decoder):
        yield from decoder.feed(torch.tensor([(yield from decoder.read(prompt))]))
        rows = [list(prompt) for _ in range(paths or rng.choice([1, 5, 11]))]
        decoder.fork(len(rows))
        for _ in range(steps):
            if len(rows) > 2 and rng.random() < 0.15:
                kept = sorted(rng.sample(range(len(rows)), len(rows) - 1))
                decoder.keep(kept)
                rows = [rows[row] for row in kept]
            rows = [[*row, rng.randrange(256)] for row in rows]
            step = yield from decoder.feed(torch.tensor(rows)[:, -1:])
        return rows, step.logits

    return work


@torch.inference_mode()
def assert_right(model, result, tolerance=1e-3):
    rows, logits = result.result(60)
    expected = model(torch.tensor(rows, device=model.device), use_cache=False).logits[:, -1].float()
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=tolerance)


def passes_of(scheduler):
    """Fills with the tokens of each request in each pass."""
    passes, run = [], scheduler.engine.packed.run
    scheduler.engine.packed.run = lambda parts: (
        passes.append([sum(len(s.slots) for s in p.segments) for p in parts]) or run(parts)
    )
    return passes


def after(gate, work):
    def waiting(*arguments):
        yield gate
        return (yield from work(*arguments))

    return waiting


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_requests_that_share_passes_get_their_own_logits(family, device):
    model = with_random_norms(tiny.model(family, **CHANGES.get(family, {}))).to(device)
    scheduler, gate = scheduler_for(model), Future()
    passes = passes_of(scheduler)
    results = [tiny.run(scheduler, after(gate, wander(seed, [7] * 140 * (seed % 2)))) for seed in range(6)]
    gate.set_result(None)
    for result in results:
        assert_right(model, result)
    assert max(map(len, passes)) >= 6


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {}),
        ("gpt_oss", {}),
        ("gpt2", {}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 8}),
    ],
)
def test_other_architectures_take_the_plain_path(family, changes):
    model = tiny.model(family, **changes)
    scheduler = scheduler_for(model)
    assert scheduler.engine.packed is None
    for result in [tiny.run(scheduler, wander(seed, [7] * 140)) for seed in range(2)]:
        assert_right(model, result)


def test_a_cpu_without_the_packed_kernels_is_still_right(monkeypatch):
    monkeypatch.setattr("routing_core.local.kernels._works", lambda _: False)
    model = tiny.model()
    assert_right(model, tiny.run(scheduler_for(model), wander(0)))


def test_bfloat16_weights_packed_in_pieces_give_float32_logits(monkeypatch):
    monkeypatch.setattr("routing_core.local.kernels._PIECE", 64 * 48)
    model = tiny.model("qwen2").bfloat16()
    result = tiny.run(scheduler_for(model), wander(0))
    assert_right(tiny.model("qwen2").bfloat16().float(), result)


def test_an_arena_grows_without_losing_a_token():
    model = tiny.model()
    assert_right(model, tiny.run(scheduler_for(model), wander(3, paths=8, steps=300)))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("seed", range(3))
def test_tokens_that_are_taken_back_leave_no_trace(family, seed):
    model, rng = tiny.model(family, **CHANGES.get(family, {})), random.Random(seed)

    def work(_, decoder):
        yield from decoder.feed(torch.tensor([[1, 2, 3]]))
        rows = [[1, 2, 3] for _ in range(10)]
        decoder.fork(len(rows))
        for _ in range(20):
            added = [rng.choices(range(256), k=rng.randint(1, 4)) for _ in rows]
            step, places = (yield from decoder.extend(added)), []
            for index, tokens in enumerate(added):
                kept = rng.randint(1, len(tokens))
                decoder.retract(index, len(tokens) - kept)
                rows[index] += tokens[:kept]
                places.append(sum(map(len, added[:index])) + kept - 1)
        return rows, step.logits[places]

    rows, logits = tiny.run(scheduler_for(model), work).result(60)
    with torch.inference_mode():
        expected = torch.cat([model(torch.tensor([row])).logits[:, -1] for row in rows])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "asked", [{}, {"schema": {"type": "array", "items": {"enum": ["yes", "maybe"]}, "minItems": 9}}]
)
def test_drafts_save_passes_and_change_no_reply(asked):
    options = {"max_new_tokens": 100, "temperature": 0.5, "top_p": 0.5, "answer": "span"}
    coconut = NoisyCoconut(repetitive_model(), tokenizer=tiny.tokenizer(), **options)
    scheduler = load(coconut.options).scheduler()
    passes = passes_of(scheduler)
    drafted, fewer = coconut.generate("Hello", seed=0, **asked), len(passes)
    scheduler.engine.cheap_rows = 0
    plain = coconut.generate("Hello", seed=0, **asked)
    assert fewer < len(passes) - fewer
    assert_same_replies(drafted, plain)


@pytest.mark.parametrize("options", [{"max_new_tokens": 10}, {"max_new_tokens": 60, "stop": list("aeiou")}])
def test_reading_tokens_late_changes_no_reply(options, monkeypatch):
    coconut = NoisyCoconut(tiny.model(), tokenizer=tiny.tokenizer(), answer="span", **options)
    load(coconut.options).scheduler().engine.cheap_rows = 0
    plain = coconut.generate("Hello", seed=0)
    monkeypatch.setattr("routing_core.local.decoder._UNREAD_STEPS", {"cpu": 4})
    assert_same_replies(coconut.generate("Hello", seed=0), plain)


def test_sampling_off_the_cpu_reads_nothing_back():
    # A tensor with no data raises if it is read.
    tokens = sample_tokens(torch.empty(2, 300, device="meta"), 0.7, 0.95, [np.random.default_rng(0)] * 2)
    assert tokens.shape == (2,)


def assert_same_replies(first, second):
    assert (first.usage, first.selected) == (second.usage, second.selected)
    for ours, theirs in zip(first.paths, second.paths, strict=True):
        assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
        assert (ours.logprob, ours.score) == pytest.approx((theirs.logprob, theirs.score), abs=1e-4)


def repetitive_model():
    model = tiny.model()
    model.lm_head.weight.data = (
        30 * model.lm_head.weight.data * (torch.arange(model.config.vocab_size) < 99)[:, None]
    )
    return model


def test_a_known_prefix_is_not_read_again_and_changes_nothing():
    coconut = NoisyCoconut(tiny.model(), tokenizer=tiny.tokenizer(), max_new_tokens=4, answer="span")
    passes = passes_of(load(coconut.options).scheduler())
    prompt = "The quick brown fox. " * 15
    cold, spent = coconut.generate(prompt, seed=1), sum(map(sum, passes))
    passes.clear()
    assert coconut.generate(prompt, seed=1) == cold
    assert sum(map(sum, passes)) == spent - 320


def test_prefixes_stay_within_their_budget():
    prefixes, arena = Prefixes(budget=64), Arena()
    arena.layers = [(torch.zeros(4), torch.zeros(4))]
    for n in range(10):
        prefixes.add([n, n], arena)
    assert [prefixes.longest([n, n, 0, 0], 2)[0] for n in range(10)] == [0] * 7 + [2] * 3


def test_a_request_that_fails_ends_alone():
    model, gate = tiny.model(), Future()
    scheduler = scheduler_for(model)

    def too_big(_):
        raise torch.OutOfMemoryError("too big")

    def fails_in_a_pass(_, decoder):
        yield from decoder.feed(torch.tensor([[1]]))
        yield from decoder.feed(torch.tensor([[1]]), alter=too_big)

    def fails_between_passes(_, decoder):
        yield from decoder.read([1] * 200 + [10**6] * 200)

    works = [wander(0), fails_in_a_pass, fails_between_passes, wander(1, [1] * 200)]
    first, second, third, last = [tiny.run(scheduler, after(gate, work)) for work in works]
    gate.set_result(None)
    assert_right(model, first)
    assert_right(model, last)
    assert isinstance(second.exception(), torch.OutOfMemoryError)
    assert isinstance(third.exception(), IndexError)


def test_requests_beyond_the_memory_bound_wait_their_turn():
    model, gate = tiny.model(), Future()
    scheduler = scheduler_for(model)
    scheduler.engine.slots, passes = 100, passes_of(scheduler)
    sizes = [50, 50, 50, 500, 50]
    results = [
        tiny.run(scheduler, after(gate, wander(n, paths=2)), slots=size) for n, size in enumerate(sizes)
    ]
    gate.set_result(None)
    for result in results:
        assert_right(model, result)
    assert max(map(len, passes)) == 2


def test_callbacks_run_in_the_callers_thread_and_may_call_the_model():
    model, threads = tiny.model(), set()
    settings = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 20, "stop": list("aeiou0123456789")}

    def read(text):
        threads.add(threading.current_thread())
        return NoisyCoconut(model, **settings, answer="span").generate("Hi").k

    assert (
        NoisyCoconut(model, **settings, answer=read, early_stop=True).generate("Hello", seed=0).answer == "5"
    )
    assert threads == {threading.current_thread()}


def test_a_seed_gives_the_same_paths_alone_and_in_a_crowd():
    coconut = NoisyCoconut(tiny.model(), tokenizer=tiny.tokenizer(), max_new_tokens=24, answer="span")

    def ask(n):
        return [path.text for path in coconut.generate(f"{'<|end|> ' * n * 2}Question {n}", seed=n).paths]

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == [ask(n) for n in range(24)]


def graphed(model, recorder):
    scheduler = scheduler_for(model)
    scheduler.engine.packed = graphs.GraphedNetwork(scheduler.engine.network, recorder)
    return scheduler


def test_a_recorded_step_needs_only_its_tensors_refilled():
    model, recorded = tiny.model("gemma3_text"), []
    scheduler = graphed(model, lambda step: recorded.append(step) or step.run)
    for result in [tiny.run(scheduler, wander(seed, paths=8, steps=200)) for seed in range(2)]:
        assert_right(model, result)
    assert 2 < len(recorded) < 30


def test_a_graph_that_gives_other_logits_is_dropped():
    model = tiny.model()
    scheduler = graphed(model, lambda step: lambda: [type(s)(s.logits + 9, s.state) for s in step.run()])
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert_right(model, tiny.run(scheduler, wander(0)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:Decoding without CUDA graphs")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
def test_cuda_graphs_are_used_and_right(dtype, tolerance):
    model = tiny.model().to("cuda", dtype)
    scheduler = scheduler_for(model)
    assert_right(model, tiny.run(scheduler, wander(0, paths=2, steps=40)), tolerance)
    assert scheduler.engine.packed._recorded


def test_a_device_map_loads_as_in_transformers(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    plain, mapped = (
        NoisyCoconut(tmp_path, max_new_tokens=8, **where).generate("Hello", seed=0)
        for where in ({"device": "cpu"}, {"device_map": {"": "cpu"}})
    )
    assert plain == mapped
