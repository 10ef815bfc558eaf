"""Our classes around other people's real models, and the local model through LlamaIndex."""

import json

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import tool
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from langchain_openai import ChatOpenAI
from llama_index.core import PromptTemplate
from llama_index.core.tools import FunctionTool
from llama_index.embeddings.huggingface import HuggingFaceEmbedding
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel

import langchain_routing
import llama_index_routing
from langchain_routing import ChatNoisyCoconut, ChatRouting, with_routing
from llama_index_routing import NoisyCoconutLLM, RoutingLLM
from real import MINILM, SMOL
from routing_core import PromptError
from routing_core.cli import main

SUM = "What is 6 times 7? Give only the number."
OPEN = "Invent a name for a dragon."
# This server samples only when told to.
SAMPLING = {"generation_config": json.dumps({"do_sample": True})}


class City(BaseModel):
    """A city."""

    name: str


def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}"


async def test_routing_around_chat_openai(server):
    inner = ChatOpenAI(
        model="granite", base_url=server, api_key="none", temperature=0, seed=1, extra_body=SAMPLING
    )
    model = ChatRouting(llm=inner, max_new_tokens=40)
    verdict = langchain_routing.get_verdict(model.invoke(SUM))
    assert (verdict.answer, verdict.paths_run, verdict.usage.total_tokens > 0) == ("42", 3, True)
    assert (
        langchain_routing.get_verdict(await model.ainvoke(OPEN, max_tokens=12, temperature=1.5)).distinct > 1
    )
    reply = model.bind_tools([tool(weather)]).invoke("What is the weather in Oslo?")
    assert reply.tool_calls[0]["args"] == {"city": "Oslo"}


async def test_routing_around_openai_like(server):
    inner = OpenAILike(
        model="granite",
        api_base=server,
        api_key="none",
        is_chat_model=True,
        is_function_calling_model=True,
        additional_kwargs={"extra_body": SAMPLING},
    )
    model = RoutingLLM(llm=inner, max_new_tokens=40, embedder=HuggingFaceEmbedding(MINILM))
    response = await model.acomplete(SUM)
    verdict = llama_index_routing.get_verdict(response)
    assert (verdict.answer, verdict.settings["temperature"]) == ("42", 0.7)
    assert response.raw.usage.total_tokens == verdict.usage.total_tokens > 0
    assert all(path.score is not None for path in verdict.paths)
    assert (
        str(model.predict_and_call([FunctionTool.from_defaults(weather)], "What is the weather in Oslo?"))
        == "Sunny in Oslo"
    )


def test_evaluating_someone_elses_server(server, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text(f"question,answer\n{SUM},42\n")
    command = ["eval", str(tmp_path / "rows.csv"), "--base-url", server, "--out", str(tmp_path), "--json"]
    assert main(command) == 2
    assert "Name the model" in capsys.readouterr().err
    assert main([*command, "--model", "granite", "--max-new-tokens", "20", "--no-chain-of-thought"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["k"], report["methods"]["self-consistency"]["accuracy"]["value"]) == (3, 1)


async def test_routing_around_a_greedy_hugging_face_pipeline():
    pipeline = HuggingFacePipeline.from_model_id(
        SMOL, "text-generation", pipeline_kwargs={"max_new_tokens": 12, "do_sample": False}
    )
    model = ChatRouting(llm=ChatHuggingFace(llm=pipeline), k=4, answer="span")
    for reply in (model.invoke(OPEN), await model.ainvoke(OPEN)):
        assert OPEN not in reply.text
        assert langchain_routing.get_verdict(reply).distinct > 1
    assert "Once upon" not in with_routing(pipeline, answer="span").invoke("Once upon a time there was")


def test_a_template_without_tools_says_so_and_still_gives_structure():
    model = ChatNoisyCoconut(model=SMOL, min_confidence=0, max_new_tokens=40, seed=0)
    with pytest.raises(PromptError, match="chat template ignores them"):
        model.bind_tools([tool(weather)]).invoke("Weather in Oslo?")
    assert isinstance(model.with_structured_output(City).invoke("Name the capital of France."), City)
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 9000)


async def test_llama_index_gets_structure_from_a_model_without_tools():
    prompt = PromptTemplate("Ann lives in {place}. Which city is that?")
    plain = NoisyCoconutLLM(model=SMOL, min_confidence=0, max_new_tokens=60, seed=0)
    assert isinstance(await plain.astructured_predict(City, prompt, place="Oslo"), City)
