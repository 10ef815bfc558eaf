"""The same calls to a model in this process and to one behind our server, and OpenAI's client on that."""

import json

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from llama_index.core import PromptTemplate
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool
from pydantic import BaseModel

import langchain_routing
import llama_index_routing
from langchain_routing import AbstentionError, ChatNoisyCoconut, ConfidenceMiddleware
from llama_index_routing import NoisyCoconutLLM
from real import GRANITE
from routing_core import CalibrationError, Calibrator, NoisyCoconut, Verdict
from routing_core.cli import main

SUM = "What is 6 times 7?"
HARD = "What is 7919 times 6841? Give only the number."
OSLO = "Ann lives in Oslo. Which city is that?"


class City(BaseModel):
    """A city."""

    name: str


def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}"


@pytest.fixture(params=["local", "served"])
def where(request):
    place = (
        {"model": GRANITE} if request.param == "local" else {"base_url": request.getfixturevalue("served")}
    )
    return {**place, "seed": 0, "max_new_tokens": 32}


async def test_langchain_answers_abstains_and_streams(where):
    model = ChatNoisyCoconut(**where)
    [chunk] = [chunk async for chunk in model.astream(SUM)]
    verdict = langchain_routing.get_verdict(chunk)
    assert ("42" in chunk.text, chunk.usage_metadata) == (True, verdict.usage.model_dump())
    assert verdict == NoisyCoconut(GRANITE, max_new_tokens=32).generate(SUM, seed=0)
    assert model.invoke(HARD, max_tokens=12, abstain_message="Pass.").text == "Pass."
    with pytest.raises(AbstentionError):
        model.invoke(HARD, max_tokens=12, on_abstain="raise")
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 40_000)
    assert model.get_num_tokens("Hello there") == 2
    assert "42" in await langchain_routing.NoisyCoconutLLM(**where).ainvoke(SUM)


def test_langchain_structure_and_agents(where):
    model = ChatNoisyCoconut(**where)
    assert model.with_structured_output(City).invoke(OSLO) == City(name="Oslo")
    agent = create_agent(model, [weather], middleware=[ConfidenceMiddleware()])
    messages = agent.invoke({"messages": [("user", "What is the weather in Oslo?")]})["messages"]
    assert [message.text for message in messages if message.type == "tool"] == ["Sunny in Oslo"]


async def test_llama_index(where):
    model = NoisyCoconutLLM(**where)
    assert (model.metadata.context_window, model.metadata.is_function_calling_model) == (32768, True)
    [chunk] = [chunk async for chunk in await model.astream_chat([ChatMessage(content=SUM)])]
    assert ("42" in chunk.delta, llama_index_routing.get_verdict(chunk).answer) == (True, "42")
    assert model.complete(HARD, max_tokens=12).text == "I don't know."
    assert model.structured_predict(City, PromptTemplate(OSLO)) == City(name="Oslo")
    called = model.predict_and_call([FunctionTool.from_defaults(weather)], "What is the weather in Oslo?")
    assert str(called) == "Sunny in Oslo"


def test_a_calibrator_applies_and_refuses_other_settings(where):
    seed = where.pop("seed")
    calibrator = Calibrator.fit([NoisyCoconut(**where).generate(SUM, seed)] * 90, [True] * 90)
    verdict = NoisyCoconut(**where, calibrator=calibrator).generate(SUM, seed)
    assert (verdict.calibrated, verdict.abstained) == (True, False)
    with pytest.raises(CalibrationError, match="k=5, not 1"):
        NoisyCoconut(**where, k=1, calibrator=calibrator).generate(SUM)


def test_evaluating_then_calibrating_then_asking(where, tmp_path, capsys):
    (tmp_path / "sums.csv").write_text(
        "question,answer\nWhat is 2 + 3?,5\nWhat is 4 + 4?,8\nWhat is 1 + 1?,3\n"
    )
    place = ["--model", GRANITE] if "model" in where else ["--base-url", where["base_url"]]
    place += ["--max-new-tokens", "24", "--k", "3"]
    assert (
        main(["eval", str(tmp_path / "sums.csv"), "--out", str(tmp_path), "--json", "--plain", *place]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["methods"]["routing, consensus"]["accuracy"]["value"] == pytest.approx(2 / 3)
    assert ("chain of thought" in report["methods"], report["mistakes"][0]["id"]) == (True, "3")
    file = str(tmp_path / "calibrator.json")
    assert main(["calibrate", str(tmp_path), "--out", file, "--max-error", "0.99"]) == 0
    assert "Expect a coverage" in capsys.readouterr().out
    assert main(["ask", "What is 2 + 3?", "--calibrator", file, "--json", "--seed", "0", *place]) == 0
    assert Verdict.model_validate_json(capsys.readouterr().out).calibrated


def test_openais_client(served):
    client = openai.OpenAI(base_url=served, api_key="none")
    chat = client.chat.completions

    def asking(text):
        return {
            "model": GRANITE,
            "messages": [{"role": "user", "content": text}],
            "seed": 0,
            "max_tokens": 32,
        }

    assert [model.id for model in client.models.list()] == [GRANITE]
    with chat.stream(**asking(SUM), stream_options={"include_usage": True}, extra_body={"k": 3}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        whole = stream.get_final_completion()
    [verdict] = [chunk.verdict for chunk in chunks if hasattr(chunk, "verdict")]
    assert ("42" in whole.choices[0].message.content, verdict["k"]) == (True, 3)
    assert whole.usage.completion_tokens == verdict["usage"]["output_tokens"]

    withheld = chat.create(**asking(HARD))
    assert (withheld.choices[0].message.refusal, withheld.verdict["abstained"]) == ("I don't know.", True)
    assert chat.parse(**asking(OSLO), response_format=City).choices[0].message.parsed == City(name="Oslo")

    forced = {"tools": [openai.pydantic_function_tool(City, name="weather")], "tool_choice": "required"}
    with chat.stream(**asking("Get the weather for the city named Oslo."), **forced) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == City(name="Oslo")
