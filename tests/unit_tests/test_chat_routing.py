import asyncio
import contextvars
import json
import pickle
import threading

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.exceptions import ModelRefusalError
from langchain_core.globals import set_llm_cache
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatResult
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_tests.unit_tests import ChatModelUnitTests
from pydantic import BaseModel

from langchain_routing import AbstentionError, ChatNoisyCoconut, ChatRouting, get_verdict
from routing_core import PromptError
from scripted import Script, ScriptedChat, chat


class TestRoutingStandard(ChatModelUnitTests):
    @property
    def chat_model_class(self):
        return ChatRouting

    @property
    def chat_model_params(self):
        return {"llm": chat("1")}


class TestNoisyCoconutStandard(ChatModelUnitTests):
    @property
    def chat_model_class(self):
        return ChatNoisyCoconut

    @property
    def chat_model_params(self):
        return {"model": "org/name"}


class Person(BaseModel):
    """A person."""

    name: str


@pytest.fixture
def global_cache():
    set_llm_cache(InMemoryCache())
    yield
    set_llm_cache(None)


async def test_every_interface_gives_the_same_reply_and_verdict():
    model = ChatRouting(llm=chat("42", "7", "42"))
    replies = [
        model.invoke("Q?"),
        await model.ainvoke("Q?"),
        *model.batch(["Q?"]),
        *await model.abatch(["Q?"]),
    ]
    replies += [*model.stream("Q?"), *[chunk async for chunk in model.astream("Q?")]]
    replies += [model.stream_events("Q?", version="v3").output]
    assert len(replies) == 7
    for reply in replies:
        assert (reply.text, get_verdict(reply).confidence) == ("42", 2 / 3)
        assert reply.usage_metadata["total_tokens"] == 36
        assert reply.response_metadata["model_name"] == "scripted"
        json.dumps(reply.response_metadata)


def test_the_calls_run_at_once():
    barrier = threading.Barrier(8, timeout=30)

    class Meeting(ScriptedChat):
        def _generate(self, *args, **kwargs):
            barrier.wait()
            return super()._generate(*args, **kwargs)

    assert get_verdict(ChatRouting(llm=Meeting(script=Script(["1"])), k=8).invoke("Q?")).votes == 8


async def test_events_hold_progress_and_only_the_chosen_reply():
    chain = ChatRouting(llm=chat("42", "7", "42")) | StrOutputParser()
    events = [event async for event in chain.astream_events("Q?")]
    kinds = [event["event"] for event in events]
    assert kinds.count("on_chat_model_start") == 1
    assert [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"] == ["42"]
    progress = [event["data"] for event in events if event["name"] == "routing_progress"]
    assert progress == [{"finished": n, "k": 3} for n in (1, 2, 3)]


def test_a_tracer_sees_the_paths_and_other_handlers_see_one_call():
    class Tokens(BaseCallbackHandler):
        def __init__(self):
            self.seen = []

        def on_llm_new_token(self, token, **kwargs):
            self.seen.append(token)

    tracer, tokens = RunCollectorCallbackHandler(), Tokens()
    with get_usage_metadata_callback() as usage:
        ChatRouting(llm=chat(*"123"), min_confidence=0.6, select="vote").invoke(
            "Q?", {"callbacks": [tracer, tokens]}
        )
    [run] = tracer.traced_runs
    assert len(run.child_runs) == 3
    assert tokens.seen == ["I don't know."]
    assert usage.usage_metadata["scripted"]["total_tokens"] == 36


def test_the_users_context_variables_reach_each_path():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("7")
    assert ChatRouting(llm=chat(lambda prompt: tenant.get())).invoke("Q?").text == "7"


def test_settings_that_fix_the_output_are_freed_on_a_copy():
    inner = chat("1", temperature=0, seed=3)
    ChatRouting(llm=inner).invoke("Q?")
    ChatRouting(llm=inner.bind(temperature=0.0, seed=4, top_p=0.01)).invoke("Q?")
    ChatRouting(llm=inner.with_retry().with_fallbacks([inner])).invoke("Q?", temperature=0, seed=1)
    assert {(call["temperature"], call["seed"], call.get("top_p")) for call in inner.script.calls} == {
        (0.7, None, None)
    }
    assert (inner.temperature, inner.seed) == (0, 3)


def test_an_unset_temperature_is_not_sent():
    inner = chat("1")
    ChatRouting(llm=inner).invoke("Q?")
    assert inner.script.calls[0]["temperature"] is None


def test_call_options_and_budgets_reach_the_model():
    inner = chat("1")
    reply = ChatRouting(llm=inner, token_budget=100).invoke("Q?", stop=["x"], k=4, user="ann")
    assert get_verdict(reply).k == 4
    assert inner.script.calls[0].items() >= {"stop": ["x"], "max_tokens": 25, "user": "ann"}.items()


@pytest.mark.usefixtures("global_cache")
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.bind(user="x"), lambda m: m.with_retry()])
def test_a_cache_holds_the_final_result_and_never_a_path(wrap):
    inner = chat(*"1234567")
    wrap(inner).invoke("Q?")
    model = ChatRouting(llm=wrap(inner), select="vote")
    first, second = model.invoke("Q?"), next(model.stream("Q?"))
    assert get_verdict(first) == get_verdict(second)
    assert (get_verdict(first).votes, len(inner.script.calls)) == (1, 4)
    assert get_verdict(ChatRouting(llm=wrap(inner), select="vote", min_confidence=1).invoke("Q?")).abstained


def test_a_models_own_cache_is_bypassed():
    inner = chat(*"1234", cache=InMemoryCache())
    inner.invoke("Q?")
    assert get_verdict(ChatRouting(llm=inner, select="vote").invoke("Q?")).distinct == 3


class WithN(ScriptedChat):
    n: int | None = None
    honours: str = "yes"

    def _generate(self, messages, stop=None, run_manager=None, n=1, **kwargs):
        if n > 1 and self.honours == "rejects":
            raise ValueError("n must be 1")
        count = n if self.honours == "yes" else 1
        results = [ScriptedChat._generate(self, messages, n=n) for _ in range(count)]
        return ChatResult(generations=[result.generations[0] for result in results])


@pytest.mark.parametrize(
    ("honours", "sent", "prompt_tokens"),
    [("yes", [3] * 6, 10), ("ignores", [3, 1, 1, 1, 1, 1], 30), ("rejects", [1] * 6, 30)],
)
def test_n_is_used_where_it_works(honours, sent, prompt_tokens):
    inner = WithN(script=Script("112"), honours=honours)
    model = ChatRouting(llm=inner)
    for reply in (model.invoke("Q?"), model.invoke("Q?")):
        assert (get_verdict(reply).votes, reply.usage_metadata["input_tokens"]) == (2, prompt_tokens)
    assert [call["n"] for call in inner.script.calls] == sent


@pytest.mark.parametrize("bad", [ConnectionError("down"), (5.0, "1")], ids=["error", "timeout"])
async def test_one_bad_path_loses_no_other(bad):
    model = ChatRouting(llm=chat("1", bad, "1"), timeout=0.5)
    for reply in (model.invoke("Q?"), await model.ainvoke("Q?")):
        assert (reply.text, get_verdict(reply).confidence) == ("1", 2 / 3)


async def test_when_all_fail_the_providers_error_surfaces():
    model = ChatRouting(llm=chat(ConnectionError("down")))
    with pytest.raises(ConnectionError, match="down"):
        model.invoke("Q?")
    with pytest.raises(ConnectionError, match="down"):
        await model.ainvoke("Q?")


async def test_cancelling_cancels_every_path():
    inner = chat((60.0, "1"))
    task = asyncio.create_task(ChatRouting(llm=inner).ainvoke("Q?"))
    while len(inner.script.calls) < 3:
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await asyncio.sleep(0.05)
    assert inner.script.cancelled == 3


async def test_early_stopping_cancels_the_slow_paths():
    inner = chat("1", "1", "1", (60.0, "2"), (60.0, "2"))
    verdict = get_verdict(await ChatRouting(llm=inner, k=5, early_stop=True).ainvoke("Q?"))
    await asyncio.sleep(0.05)
    assert (verdict.paths_run, verdict.k, inner.script.cancelled) == (3, 5, 2)


def test_cut_off_replies_give_no_confidence():
    reply = ChatRouting(llm=chat(AIMessage("1", response_metadata={"stop_reason": "max_tokens"}))).invoke(
        "Q?"
    )
    assert (reply.text, get_verdict(reply).confidence) == ("1", 0)


def test_tool_calls_agree_by_content_and_return_intact():
    inner = chat(("Person", {"name": "Ann"}), ("Person", {"name": "Bob"}), ("Person", {"name": "Ann"}))
    reply = ChatRouting(llm=inner).bind_tools([Person]).invoke("Who?")
    assert (reply.tool_calls[0]["args"], get_verdict(reply).votes) == ({"name": "Ann"}, 2)
    assert ChatRouting(llm=inner).with_structured_output(Person).invoke("Who?") == Person(name="Ann")
    assert (
        get_verdict(
            ChatRouting(llm=inner).with_structured_output(Person, include_raw=True).invoke("Who?")
        ).votes
        == 2
    )


def test_an_abstention_shows_nothing_of_the_withheld_reply():
    inner = chat(*[("Person", {"name": name}) for name in ("Ann", "Bob", "Cy")])
    model = ChatRouting(llm=inner, min_confidence=0.6, abstain_message="Unsure.", select="vote")
    reply = model.bind_tools([Person]).invoke("Who?")
    assert (reply.content, reply.tool_calls, reply.additional_kwargs) == ("Unsure.", [], {})
    for include_raw in (False, True):
        with pytest.raises(AbstentionError):
            model.with_structured_output(Person, include_raw=include_raw).invoke("Who?")


def test_raising_works_with_fallbacks():
    model = ChatRouting(llm=chat(*"123"), min_confidence=0.6, on_abstain="raise", select="vote")
    with pytest.raises(ModelRefusalError) as caught:
        model.invoke("Q?")
    assert pickle.loads(pickle.dumps(caught.value)).verdict == caught.value.verdict
    safe = model.with_fallbacks([chat("strong")], exceptions_to_handle=(AbstentionError,))
    assert safe.invoke("Q?").text == "".join(chunk.text for chunk in safe.stream("Q?")) == "strong"


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="Did you mean 'min_confidence'"):
        ChatRouting(llm=chat("1"), min_confidense=0.9)
    with pytest.raises(ValueError, match="llm"):
        ChatRouting(llm="gpt")
    with pytest.raises(PromptError, match="empty"):
        ChatRouting(llm=chat("1")).invoke("")
    with pytest.raises(TypeError, match="with_routing"):
        ChatRouting(llm=chat("1") | StrOutputParser()).invoke("Q?")
    with pytest.raises(ValueError, match="carries no verdict"):
        get_verdict(AIMessage("1"))
