import asyncio
import copy
import pickle
import threading

import pytest
from llama_index.core import PromptTemplate
from llama_index.core.agent.workflow import AgentStream, AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.llms import ChatMessage, MockLLM
from llama_index.core.memory import ChatSummaryMemoryBuffer, FactExtractionMemoryBlock, Memory
from llama_index.core.memory.memory_blocks.fact import DEFAULT_FACT_EXTRACT_PROMPT
from pydantic import BaseModel

import langchain_routing
import tiny
from llama_index_routing import AbstentionError, NoisyCoconutLLM, RoutingLLM, get_verdict
from routing_core import route
from scripted import by_length, chat, llm

ASK = [ChatMessage(content="How many?")]


class Person(BaseModel):
    """A person."""

    name: str


def routed(*replies, **options):
    return RoutingLLM(llm=llm(*replies), **{"select": "vote", **options})


async def every_interface(model):
    replies = [model.chat(ASK), await model.achat(ASK), model.complete("Q?"), await model.acomplete("Q?")]
    chunks = [*model.stream_chat(ASK), *model.stream_complete("Q?")]
    for stream in (await model.astream_chat(ASK), await model.astream_complete("Q?")):
        chunks += [chunk async for chunk in stream]
    return replies, chunks


@pytest.mark.parametrize(("threshold", "text"), [(None, "42"), (1.0, "I don't know.")])
async def test_every_interface_gives_the_same_reply_and_verdict(threshold, text):
    replies, chunks = await every_interface(routed("42", "7", "42", min_confidence=threshold))
    assert [chunk.delta for chunk in chunks] == [text] * 4
    for reply in replies + chunks:
        assert (str(reply).removeprefix("assistant: "), get_verdict(reply).confidence) == (text, 2 / 3)


async def test_events_and_tokens_are_counted_once():
    seen = []

    class Listener(BaseEventHandler):
        def handle(self, event, **kwargs):
            seen.append(event.class_name())

    counter, listener = TokenCountingHandler(), Listener()
    get_dispatcher().add_event_handler(listener)
    try:
        await every_interface(RoutingLLM(llm=llm("1", callback_manager=CallbackManager([counter]))))
        assert (seen.count("LLMChatEndEvent"), seen.count("LLMCompletionEndEvent")) == (4, 4)
        llm("1").chat(ASK)
        assert seen.count("LLMChatEndEvent") == 5
    finally:
        get_dispatcher().event_handlers.remove(listener)
    assert (len(counter.llm_token_counts), counter.total_llm_token_count) == (8, 8 * 36)


def test_the_default_temperature_is_raised_on_a_copy_and_the_rest_is_kept():
    inner = llm("1", window=1234, system_prompt="Be brief.")
    model = RoutingLLM(llm=inner)
    model.predict(PromptTemplate("How many?"))
    assert [(call["temperature"], call["prompt"]) for call in inner.script.calls] == [
        (0.7, "Be brief.\nHow many?")
    ] * 3
    assert (inner.temperature, model.metadata.context_window) == (0.1, 1234)


async def test_a_blocking_llm_runs_its_paths_at_once_off_the_loop():
    barrier = threading.Barrier(12, timeout=30)

    class Meeting(MockLLM):
        def complete(self, prompt, formatted=False, **kwargs):
            barrier.wait()
            return super().complete("7")

    assert get_verdict(await RoutingLLM(llm=Meeting(), k=12).acomplete("How many?")).votes == 12


async def test_failure_and_cancellation():
    assert get_verdict(await routed("1", ConnectionError(), "1").achat(ASK)).votes == 2
    with pytest.raises(ConnectionError):
        routed(ConnectionError()).chat(ASK)
    model = routed((60.0, "1"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(model.achat(ASK), 0.3)
    await asyncio.sleep(0.05)
    assert model.llm.script.cancelled == 3


def test_verdicts_in_the_history_are_not_sent_on():
    model = routed("1")
    earlier = model.chat(ASK).message
    model.chat([*ASK, earlier, *ASK])
    assert not model.llm.script.calls[-1]["messages"][1].additional_kwargs
    assert get_verdict(earlier).votes == 3


async def test_structured_output_is_voted_on_and_raises_on_abstention():
    people, prompt = [("Person", {"name": name}) for name in ("Ann", "Bob", "Ann")], PromptTemplate("Who?")
    model = routed(*people)
    assert model.structured_predict(Person, prompt) == await model.astructured_predict(Person, prompt)
    assert list(model.stream_structured_predict(Person, prompt)) == [Person(name="Ann")]
    assert model.as_structured_llm(Person).chat(ASK).raw == Person(name="Ann")
    with pytest.raises(AbstentionError):
        routed(*people, min_confidence=1).structured_predict(Person, prompt)
    assert not issubclass(AbstentionError, ValueError | TypeError)


def test_pickling_and_copying_leave_the_live_object_whole():
    model = RoutingLLM(llm=MockLLM(max_tokens=1), k=2)
    model.complete("Q?")
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert get_verdict(twin.complete("Q?")).k == 2
    guarded = RoutingLLM(llm=MockLLM(), approve=lambda verdict: False)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(guarded)
    assert guarded.approve


def steps(kind, names):
    if kind == "react":
        calls = [f'Thought: go\nAction: delete\nAction Input: {{"name": "secret-{name}"}}' for name in names]
        return [*calls, *["Thought: done\nAnswer: Done"] * 3]
    return [*[("delete", {"name": f"secret-{name}"}) for name in names], *["Done"] * 3]


async def run_agent(kind, names, **options):
    ran = []

    def delete(name: str) -> str:
        """Delete a file."""
        ran.append(name)
        return "deleted"

    agent = (ReActAgent if kind == "react" else FunctionAgent)(
        tools=[delete], llm=routed(*steps(kind, names), **options)
    )
    handler = (AgentWorkflow([agent]) if kind == "workflow" else agent).run("Delete the old file.")
    streamed = [(e.delta, e.tool_calls) async for e in handler.stream_events() if isinstance(e, AgentStream)]
    return ran, await handler, str(streamed)


@pytest.mark.parametrize("kind", ["function", "react", "workflow"])
async def test_an_agent_runs_only_the_calls_that_paths_agree_on(kind):
    ran, result, _ = await run_agent(kind, "aab")
    assert (ran, str(result), get_verdict(result).votes) == (["secret-a"], "Done", 3)
    for names, options in (("abc", {}), ("aab", {"tool_confidence": {"delete": 1.0}})):
        ran, result, streamed = await run_agent(kind, names, **options)
        assert (ran, get_verdict(result).reason) == ([], "disagreement")
        assert "secret" not in str(result) + streamed


@pytest.mark.parametrize("kind", ["function", "react"])
@pytest.mark.parametrize("answer", [True, False, "no"])
async def test_a_person_approves_exactly_the_call_that_runs(kind, answer):
    asked = []

    async def approve(verdict):
        asked.append(verdict.tool_calls[0]["arguments"]["name"])
        return answer

    ran, _, _ = await run_agent(kind, "abc", approve=approve)
    assert len(asked) == 1
    assert ran == (asked if answer is True else [])


@pytest.mark.parametrize("replies", [("42", "Answer: 42", "7"), ("1", "2", "33"), ("", "No idea.", "5")])
async def test_the_core_and_both_adapters_give_one_verdict(replies):
    options = {"embedder": by_length, "select": "consensus", "min_confidence": 0.6}
    verdicts = [
        route(replies, "How many?", **options),
        langchain_routing.get_verdict(
            await langchain_routing.ChatRouting(llm=chat(*replies), **options).ainvoke("How many?")
        ),
        get_verdict(await RoutingLLM(llm=llm(*replies), **options).achat(ASK)),
    ]
    core, first, second = (verdict.model_dump(exclude={"usage", "settings"}) for verdict in verdicts)
    assert core == first == second
    assert verdicts[1].usage == verdicts[2].usage


async def test_a_memory_gets_a_brief_verdict_with_nothing_withheld():
    memory = Memory.from_defaults()
    model = routed(*(f"{n}777" for n in range(9)), k=9, min_confidence=0.6)
    assert len(get_verdict(await FunctionAgent(llm=model).run("How many?", memory=memory)).paths) == 9
    stored = (await memory.aget())[-1]
    assert (get_verdict(stored).reason, "777" in str(stored.additional_kwargs)) == ("disagreement", False)
    assert len(str(stored.additional_kwargs)) < 300


async def test_a_doubted_summary_does_not_erase_a_memory():
    model = routed(*(f"<fact>Bob is {n}</fact>" for n in "123"), min_confidence=1)
    said = [ChatMessage(content="I am Bob, and I live far away in Oslo.")] * 2
    assert "Bob" in ChatSummaryMemoryBuffer.from_defaults(said, model, token_limit=4).get()[0].content
    block = FactExtractionMemoryBlock(llm=model)
    await block.aput(said)
    assert "Bob" in block.facts[0]


def test_the_llm_inside_a_structured_one_samples_freely():
    inner = llm(("Person", {"name": "Ann"}), temperature=0)
    RoutingLLM(llm=inner.as_structured_llm(Person)).complete("Who?")
    assert ([call["temperature"] for call in inner.script.calls], inner.temperature) == ([0.7] * 3, 0)


def test_a_threshold_for_a_tool_that_is_not_there_warns():
    with pytest.warns(UserWarning, match="'refnud'"):
        routed("Hi", tool_confidence={"refnud": 1}).chat_with_tools([], "Go")


def test_a_local_model_given_temperature_0_out_of_habit_still_samples():
    given = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "temperature": 0, "max_new_tokens": 2}
    verdicts = [
        get_verdict(NoisyCoconutLLM(**given).complete("Hi")),
        langchain_routing.get_verdict(langchain_routing.ChatNoisyCoconut(**given).invoke("Hi")),
        langchain_routing.get_verdict(langchain_routing.NoisyCoconutLLM(**given).generate(["Hi"])),
        get_verdict(NoisyCoconutLLM(**given, k=1).complete("Hi")),
    ]
    assert [verdict.settings["temperature"] for verdict in verdicts] == [0.7, 0.7, 0.7, 0]


def test_a_prompt_like_a_memorys_does_not_free_a_tool_call():
    model = routed(*steps("function", "abc"))
    with pytest.raises(AbstentionError):
        model.chat_with_tools([], DEFAULT_FACT_EXTRACT_PROMPT.format(existing_facts=""))
