"""Limits, keys and endings, on a small random model."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import servers
import tiny
from routing_core import NoisyCoconut
from routing_core.cli import main
from routing_core.local.loading import load
from routing_core.options import LocalOptions, ServeOptions
from routing_core.serving.app import create_app

HELLO = [{"role": "user", "content": "Hello"}]
# So flat a distribution over so many tokens all but never reaches the end token.
ENDLESS = {"messages": HELLO, "max_tokens": 10**5, "temperature": 50}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tiny.saved(tmp_path_factory.mktemp("model"), max_position_embeddings=10**6, vocab_size=50_000)
    return LocalOptions(model=folder, max_new_tokens=8, answer="span")


@pytest.fixture(scope="module")
def url(options):
    limits = ServeOptions(limit_body=10_000, limit_tokens=10**5, limit_queue=4)
    with servers.in_thread(create_app(options, limits)) as url:
        yield url


def post(url, headers=None, **body):
    return httpx.post(
        f"{url}/chat/completions", json={"messages": HELLO, **body}, headers=headers, timeout=60
    )


def in_hand(url):
    return json.loads(servers.health(url))["requests"]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"k": 17}, 400, "at most 16"),
        ({"k": 0}, 400, "k: "),
        ({"max_completion_tokens": 10**6}, 400, "max_tokens is 1000000"),
        ({"token_budget": 10**9, "max_tokens": 10**7}, 400, "max_tokens"),
        ({"latent_steps": 10**6}, 400, "latent_steps"),
        ({"user": "x" * 20_000}, 413, "10000 bytes"),
        ({"model": "gpt2"}, 404, "one model"),
        *[({name: "gpt2"}, 400, f"cannot set '{name}'") for name in ("embedder", "calibrator", "base_url")],
        ({"n": 2}, 400, "n: "),
        ({"presence_penalty": 1}, 400, "presence_penalty"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": " "}]}, 400, "empty"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "other than text"),
        ({"messages": [*HELLO, {"role": "assistant", "tool_calls": [3]}]}, 400, "malformed"),
        ({"tools": [{"function": 3}]}, 400, "malformed"),
        ({"response_format": {"type": "nonsense"}}, 400, "JSON Schema"),
        ({"timeout": 1e-9}, 504, "timeout"),
    ],
)
def test_a_bad_request_gets_openais_error(url, body, status, message):
    response = post(url, **body)
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert message in error["message"]


def test_what_is_not_a_request_gets_openais_error(url):
    as_json = {"content-type": "application/json"}
    responses = [
        httpx.post(f"{url}/chat/completions", content="{", headers=as_json),
        httpx.post(f"{url}/chat/completions", content="{}"),
        httpx.get(f"{url}/nothing"),
    ]
    assert [(r.status_code, "error" in r.json()) for r in responses] == [
        (400, True),
        (415, True),
        (404, True),
    ]


def test_a_habitual_temperature_of_zero_gives_no_copies(url):
    verdict = post(url, temperature=0, top_p=0.1, frequency_penalty=0, seed=1).json()["verdict"]
    assert (verdict["settings"]["temperature"], verdict["settings"]["top_p"]) == (0.7, 0.95)


def test_without_a_key_only_loopback_is_answered(url):
    for headers in ({"host": "example.test"}, {"x-forwarded-for": "192.0.2.1"}):
        assert post(url, headers).status_code == 403


def test_a_key_guards_all_but_health(options, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "right")
    with servers.in_thread(create_app(options, ServeOptions(api_key="right"))) as url:
        assert (
            httpx.get(f"{url}/models").status_code
            == post(url, {"authorization": "Bearer x"}).status_code
            == 401
        )
        assert servers.health(url)
        # Had the client sent the user's OpenAI key, it would have been let in.
        with pytest.raises(PermissionError, match="ROUTING_API_KEY"):
            NoisyCoconut(base_url=url).generate("Hello")
        client = NoisyCoconut(base_url=url, api_key="right")
        assert client.generate("Hello").k == 5
        assert "right" not in repr(client.options) + str(client.options.describe())


def test_the_command_will_not_open_up_without_a_key(capsys, monkeypatch):
    monkeypatch.delenv("ROUTING_API_KEY", raising=False)
    assert main(["serve", "--host", "0.0.0.0"]) == 2
    assert "needs an API key" in capsys.readouterr().err


async def test_a_full_queue_says_429_and_hanging_up_frees_it(url, options):
    scheduler = load(options).scheduler()
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        tasks = [asyncio.create_task(client.chat.completions.create(model="", **ENDLESS)) for _ in range(4)]
        await asyncio.to_thread(servers.until, lambda: len(scheduler._running) == 4)
        with pytest.raises(openai.RateLimitError) as refused:
            await client.chat.completions.create(model="", messages=HELLO)
        assert refused.value.response.headers["retry-after"] == "1"
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(servers.until, lambda: not scheduler._running and not in_hand(url), 10)


def test_concurrent_clients_get_their_own_verdicts(url, options):
    def ask(model, n):
        return [path.text for path in model.generate(f"Question {n}", seed=n).paths]

    with ThreadPoolExecutor(4) as pool:
        remote = list(pool.map(ask, [NoisyCoconut(base_url=url)] * 12, range(12)))
    assert remote == [ask(NoisyCoconut(options.model, max_new_tokens=8), n) for n in range(12)]


def test_a_crash_is_a_500_that_logs_no_prompt(url, monkeypatch, caplog):
    async def crash(_, request):
        raise RuntimeError(request.question)

    monkeypatch.setattr("routing_core.noisy_coconut.arun", crash)
    response = post(url)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "RuntimeError" in caplog.text
    assert "Hello" not in caplog.text + response.text


def test_sigterm_finishes_what_is_running(options):
    arguments = ("routing_core", "serve", "--model", options.model, "--answer", "span")
    with servers.in_process(*arguments) as (url, process, output), ThreadPoolExecutor() as pool:
        running = pool.submit(post, url, **{**ENDLESS, "max_tokens": 100})
        servers.until(lambda: in_hand(url))
        process.send_signal(signal.SIGTERM)
        assert running.result().json()["usage"]["completion_tokens"] > 300
        process.wait(30)
        assert "Hello" not in output()


def test_a_client_loads_no_torch(url):
    code = f"""
import sys
from langchain_routing import ChatNoisyCoconut
from llama_index_routing import NoisyCoconutLLM
chat, llm = ChatNoisyCoconut(base_url={url!r}), NoisyCoconutLLM(base_url={url!r})
print(chat.invoke("Hello").text, chat.get_num_tokens("Hello"), llm.metadata.context_window, end=" ")
print("torch" in sys.modules)
"""
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert shown == "I don't know. 5 1000000 False\n"


@pytest.mark.parametrize("option", [{"answer": len}, {"device": "cpu"}, {"embedder": "x"}])
def test_what_cannot_be_sent_is_refused(option):
    with pytest.raises(ValueError, match="cannot be sent to a server"):
        NoisyCoconut(base_url="http://127.0.0.1:1/v1", **option)
