"""A real model's doubtful tool call, in each kind of agent."""

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.tools import FunctionTool

import langchain_routing
import llama_index_routing
from langchain_routing import ChatNoisyCoconut, ConfidenceMiddleware
from llama_index_routing import NoisyCoconutLLM
from real import GRANITE

SETTINGS = {"model": GRANITE, "seed": 0, "max_new_tokens": 80}
STRICT = {"tool_confidence": {"refund": 1.0}}
VAGUE = "Refund a few hundred dollars on order B4."


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(order: str, dollars: int) -> str:
        """Refund an order."""
        paid.append({"order": order, "dollars": dollars})
        return "Refunded."

    return refund


async def test_a_doubted_step_goes_to_the_fallback_model(refund, paid):
    guard = ConfidenceMiddleware(**STRICT, fallback=ChatNoisyCoconut(**SETTINGS, k=1))
    agent = create_agent(ChatNoisyCoconut(**SETTINGS), [refund], middleware=[guard])
    _, step, *_ = (await agent.ainvoke({"messages": [("user", VAGUE)]}))["messages"]
    assert langchain_routing.get_verdict(step).k == 1
    assert paid == [step.tool_calls[0]["args"]]


def test_an_approval_outlasts_the_agent_in_sqlite(refund, paid, tmp_path):
    def run(value):
        with SqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
            guard = ConfidenceMiddleware(**STRICT, on_abstain="interrupt")
            agent = create_agent(
                ChatNoisyCoconut(**SETTINGS), [refund], middleware=[guard], checkpointer=saver
            )
            return agent.invoke(value, {"configurable": {"thread_id": "1"}})

    paused = run({"messages": [("user", VAGUE)]})
    [call] = paused["__interrupt__"][0].value["action_requests"]
    assert not paid
    resumed = run(Command(resume={"decisions": [{"type": "approve"}]}))
    assert paid == [call["args"]]
    assert langchain_routing.get_verdict(resumed["messages"][1]) == langchain_routing.get_verdict(paused)


@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
async def test_a_workflow_runs_a_call_only_if_enough_paths_agree(kind, refund, paid):
    async def run(share):
        llm = NoisyCoconutLLM(**SETTINGS, min_confidence=0, tool_confidence={"refund": share})
        tool = FunctionTool.from_defaults(refund, return_direct=True)
        return await AgentWorkflow([kind(tools=[tool], llm=llm)]).run(VAGUE)

    withheld = llama_index_routing.get_verdict(await run(1.0))
    assert (withheld.reason, paid) == ("disagreement", [])
    await run(withheld.confidence)
    assert paid == [withheld.tool_calls[0]["arguments"]]
