import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, SummarizationMiddleware, after_model
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from pydantic import BaseModel

from langchain_routing import AbstentionError, ChatRouting, ConfidenceMiddleware, get_verdict
from scripted import chat

ASK = {"messages": [("user", "Delete the old file.")]}
THREAD = {"configurable": {"thread_id": "1"}}


class Report(BaseModel):
    """A report."""

    count: int


def deleting(names):
    return chat(*[("delete", {"name": f"secret-{name}"}) for name in names], *["Done"] * 3)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent(ran):
    @tool
    def delete(name: str) -> str:
        """Delete a file."""
        ran.append(name)
        return "deleted"

    def build(model, before=(), behind=(), checkpointer=None, **options):
        middleware = [*before, ConfidenceMiddleware(select="vote", **options), *behind]
        return create_agent(model, [delete], middleware=middleware, checkpointer=checkpointer)

    return build


@pytest.mark.parametrize(("names", "expected"), [("aab", ["secret-a"]), ("abc", [])])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: ChatRouting(llm=model, select="vote")])
async def test_a_call_runs_only_with_a_strict_majority(agent, ran, names, expected, wrap):
    result = agent(wrap(deleting(names))).invoke(ASK)
    await agent(wrap(deleting(names))).ainvoke(ASK)
    assert ran == expected * 2
    assert get_verdict(result).abstained == (not expected)
    assert "secret" not in result["messages"][-1].text


def test_a_tool_can_need_more(agent, ran):
    result = agent(deleting("aab"), tool_confidence={"delete": 1.0}).invoke(ASK)
    assert not ran
    assert "2 of 3 paths agree" in result["messages"][-1].text


def test_a_misspelt_tool_is_pointed_out(agent):
    with pytest.warns(UserWarning, match="'delet'"):
        agent(deleting("aaa"), tool_confidence={"delet": 1.0}).invoke(ASK)


def test_it_holds_beside_another_after_model_hook(agent, ran):
    idle = after_model(lambda state, runtime: None)
    for place in ("before", "behind"):
        assert get_verdict(agent(deleting("abc"), **{place: [idle]}).invoke(ASK)).abstained
    assert not ran


def test_a_cached_step_does_not_pass_a_stricter_guard(agent, ran):
    model = ChatRouting(llm=chat(*[("delete", {"name": name}) for name in "aab"]), cache=InMemoryCache())
    with pytest.raises(RecursionError):
        agent(model).invoke(ASK, {"recursion_limit": 4})
    ran.clear()
    agent(model, tool_confidence={"delete": 1.0}).invoke(ASK)
    assert not ran


def test_a_model_swapped_in_behind_the_guard_runs_no_tool(agent, ran):
    with pytest.raises(RuntimeError, match="List ConfidenceMiddleware last"):
        agent(deleting("abc"), behind=[ModelFallbackMiddleware(deleting("z"))]).invoke(ASK)
    assert not ran


def test_doubt_can_escalate_or_raise(agent, ran):
    agent(deleting("abc"), fallback=deleting("zzz")).invoke(ASK)
    agent(deleting("abc"), fallback=deleting("xyz")).invoke(ASK)
    assert ran == ["secret-z"]
    with pytest.raises(AbstentionError):
        agent(deleting("abc"), on_abstain="raise").invoke(ASK)


@pytest.mark.parametrize("on_abstain", ["message", "interrupt"])
async def test_nothing_withheld_is_streamed(agent, on_abstain):
    graph = agent(deleting("abc"), on_abstain=on_abstain, checkpointer=InMemorySaver())
    streamed = [message async for message, _ in graph.astream(ASK, THREAD, stream_mode="messages")]
    assert len(streamed) == 1
    assert not streamed[0].tool_calls
    assert "secret" not in streamed[0].text


def test_an_accepted_reply_is_streamed_once(agent):
    assert [m.text for m, _ in agent(chat("Done")).stream(ASK, stream_mode="messages")] == ["Done"]


@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_person_decides_on_exactly_the_call_that_runs(agent, ran, tmp_path, decision):
    model = deleting("abc")
    with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        [pause] = agent(model, on_abstain="interrupt", checkpointer=saver).invoke(ASK, THREAD)[
            "__interrupt__"
        ]
    assert not ran
    with SqliteSaver.from_conn_string(str(tmp_path / "db")) as saver:
        graph = agent(model, on_abstain="interrupt", checkpointer=saver)
        messages = graph.invoke(Command(resume={"decisions": [{"type": decision}]}), THREAD)["messages"]
    assert ran == ([pause.value["action_requests"][0]["args"]["name"]] if decision == "approve" else [])
    assert [type(message) for message in messages[1:]] == [AIMessage, ToolMessage, AIMessage]
    assert messages[2].tool_call_id == messages[1].tool_calls[0]["id"]
    assert (get_verdict(messages[1]).votes, len(model.script.calls)) == (1, 6)


def test_an_unclear_reply_approves_nothing(agent, ran):
    graph = agent(deleting("abc"), on_abstain="interrupt", checkpointer=InMemorySaver())
    graph.invoke(ASK, THREAD)
    with pytest.raises(ValueError, match="Resume with"):
        graph.invoke(Command(resume="no"), THREAD)
    assert not ran


def test_the_history_stays_valid_for_the_next_turn(agent):
    graph = agent(deleting("abc"), checkpointer=InMemorySaver())
    graph.invoke(ASK, THREAD)
    messages = graph.invoke({"messages": [("user", "Never mind.")]}, THREAD)["messages"]
    assert [message.type for message in messages] == ["human", "ai", "human", "ai"]
    assert (messages[1].tool_calls, get_verdict(messages[1]).abstained, messages[3].text) == (
        [],
        True,
        "Done",
    )


def test_a_structured_agent_never_loops_on_an_abstention():
    inner = chat(*[("Report", {"count": n}) for n in range(3)])
    model = ChatRouting(llm=inner, min_confidence=0.6, select="vote")
    with pytest.raises(AbstentionError):
        create_agent(model, response_format=Report).invoke(ASK)
    result = create_agent(model, response_format=Report, middleware=[ConfidenceMiddleware()]).invoke(ASK)
    assert (result.get("structured_response"), get_verdict(result).abstained) == (None, True)
    assert len(inner.script.calls) == 6


@pytest.mark.parametrize(
    "wrap", [lambda m: m.with_config(tags=["x"]), lambda m: m.bind(k=3), lambda m: m.with_fallbacks([m])]
)
def test_a_wrapped_model_that_votes_is_not_voted_on_again(wrap, agent, ran):
    model = ChatRouting(llm=chat(*[("delete", {"name": name}) for name in "aab"]), select="vote")
    verdict = get_verdict(agent(wrap(model), tool_confidence={"delete": 1.0}).invoke(ASK))
    assert (verdict.votes, verdict.abstained, ran) == (2, True, [])


def test_a_bound_threshold_outlasts_binding_tools():
    model = ChatRouting(llm=deleting("abc"), select="vote").bind(min_confidence=1.0)
    assert not model.bind_tools([Report]).invoke("Go").tool_calls


def test_a_doubted_summary_does_not_erase_the_history():
    writer = ChatRouting(llm=chat("Bob 1", "Bob 2", "Bob 3"), select="vote", min_confidence=1, answer="span")
    summarise = SummarizationMiddleware(writer, trigger=("messages", 3), keep=("messages", 1))
    turns = [("user", "I am Bob."), ("ai", "Hello."), ("user", "Who am I?")]
    assert (
        "Bob"
        in create_agent(chat("Hm."), middleware=[summarise]).invoke({"messages": turns})["messages"][0].text
    )
