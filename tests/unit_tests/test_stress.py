"""Many callers, odd inputs and copies, through the public classes on a small random model."""

import asyncio
import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from langchain_core.load import dumps

import langchain_routing
import llama_index_routing
import servers
import tiny
from langchain_routing import ChatNoisyCoconut, ChatRouting, ConfidenceGate, with_routing
from llama_index_routing import NoisyCoconutLLM, RoutingLLM
from routing_core import NoisyCoconut, PromptError
from routing_core.local.arena import Arena

QUICK = {"max_new_tokens": 4, "latent_steps": 2, "answer": "span"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"), max_position_embeddings=10**6, vocab_size=258)


def texts(verdict):
    return [path.text for path in verdict.paths]


async def test_32_threads_and_200_tasks_each_get_their_own_verdict(folder):
    chat, llm = ChatNoisyCoconut(model=folder, **QUICK), NoisyCoconutLLM(model=folder, **QUICK)
    prompts = [f"{'Some shared opening. ' * (n % 3 * 8)}<|end|> {n}" for n in range(20)]
    alone = [
        texts(NoisyCoconut(folder, **QUICK).generate(prompt, seed=n)) for n, prompt in enumerate(prompts)
    ]

    def in_thread(n):
        return texts(langchain_routing.get_verdict(chat.invoke(prompts[n % 20], seed=n % 20)))

    async def in_task(n):
        return texts(llama_index_routing.get_verdict(await llm.acomplete(prompts[n % 20], seed=n % 20)))

    with ThreadPoolExecutor(32) as pool:
        threaded = pool.map(in_thread, range(100))
        tasks, doomed = ([asyncio.create_task(in_task(n)) for n in range(count)] for count in (200, 40))
        await asyncio.sleep(0.2)
        for task in doomed:
            task.cancel()
        assert (await asyncio.gather(*tasks), list(threaded)) == (alone * 10, alone * 5)


@pytest.mark.parametrize("k", [1, 64])
@pytest.mark.parametrize(
    "prompt", ["你好 🦄 مرحبا \u200b\x00", "{context} {{ x }} {% if %} <|start|>", "word " * 300]
)
def test_any_k_and_any_text(folder, k, prompt):
    verdict = NoisyCoconut(folder, k, **QUICK).generate(prompt, seed=0)
    assert (verdict.k, verdict.paths_run) == (k, k)
    assert texts(verdict)[0] == texts(NoisyCoconut(folder, **QUICK).generate(prompt, seed=0))[0]


def test_half_an_emoji_is_a_clear_error(folder):
    with pytest.raises(PromptError, match="surrogate"):
        NoisyCoconut(folder, **QUICK).generate("cut \ud83e")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_used_model_can_be_copied(folder, clone):
    chat, llm = (
        kind(model=folder, seed=0, min_confidence=0, **QUICK) for kind in (ChatNoisyCoconut, NoisyCoconutLLM)
    )
    wrapping = {"k": 1, "select": "vote", "answer": "span"}
    for model in (
        chat,
        ChatRouting(llm=chat, **wrapping),
        with_routing(chat, **wrapping),
        ConfidenceGate(chat),
    ):
        assert model.invoke("Hello").text == clone(model).invoke("Hello").text
    for model in (llm, RoutingLLM(llm=llm, **wrapping)):
        assert model.complete("Hello").text == clone(model).complete("Hello").text


def test_a_servers_key_is_in_nothing_that_is_traced():
    where = {"base_url": "http://127.0.0.1:1/v1", "api_key": "sesame"}
    chat, llm = ChatNoisyCoconut(**where), NoisyCoconutLLM(**where)
    assert "sesame" not in f"{chat!r} {dumps(chat)} {chat._get_llm_string()} {llm!r} {llm.to_json()}"


def test_a_thousand_calls_leak_nothing(monkeypatch):
    # oneDNN keeps code for each of the last 1,024 shapes that it saw, which would look like a leak here.
    monkeypatch.setattr("routing_core.local.kernels._works", lambda _: False)
    model = ChatNoisyCoconut(
        model=tiny.model(), tokenizer=tiny.tokenizer(), k=2, max_new_tokens=1, latent_steps=0
    )

    def usage(calls):
        for start in range(0, calls, 20):
            model.batch([f"Question {start + n}" for n in range(20)], {"max_concurrency": 8})
        gc.collect()
        arenas = sum(type(item) is Arena for item in gc.get_objects())
        return psutil.Process().memory_info().rss, arenas, threading.active_count()

    before, after = usage(200), usage(1000)
    assert after[0] - before[0] < 30 * 2**20
    assert all(now <= then for now, then in zip(after[1:], before[1:], strict=True))


def test_a_loaded_model_is_freed_with_its_last_user():
    model = tiny.model()
    NoisyCoconut(model, tokenizer=tiny.tokenizer(), **QUICK).generate("Hello")
    gone = weakref.ref(model)
    del model
    # The scheduler's thread may still be ending its turn.
    assert servers.until(lambda: gc.collect() >= 0 and gone() is None, 5)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_ends_the_paths_and_leaves_the_model_usable(tmp_path):
    folder = tiny.saved(tmp_path, max_position_embeddings=10**6, vocab_size=50_000)
    code = f"""
from routing_core import NoisyCoconut
from routing_core.conversation import Request
from routing_core.noisy_coconut import run
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
endless = NoisyCoconut({folder!r}, max_new_tokens=10**5, temperature=50).options
try:
    run(endless, Request.of("Hello"), lambda *_: print(flush=True))
except KeyboardInterrupt:
    print(NoisyCoconut({folder!r}, max_new_tokens=2).generate("Hello").k)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0].strip() == "5"
        finally:
            process.kill()


async def test_the_text_llm_answers_a_batch_in_order(folder):
    model = langchain_routing.NoisyCoconutLLM(model=folder, seed=0, min_confidence=0, **QUICK)
    prompts = [f"Question {n}" for n in range(6)]
    assert model.batch(prompts) == await model.abatch(prompts) == [model.invoke(prompt) for prompt in prompts]
