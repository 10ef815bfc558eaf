import asyncio
import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_index.core.chat_engine import (
    CondensePlusContextChatEngine,
    CondenseQuestionChatEngine,
    ContextChatEngine,
    SimpleChatEngine,
)
from llama_index.core.evaluation import BatchEvalRunner
from llama_index.core.llms import ChatMessage
from llama_index.core.postprocessor import LLMRerank
from llama_index.core.query_engine import RetrieverQueryEngine, SubQuestionQueryEngine
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import QueryEngineTool

from llama_index_routing import (
    AbstentionError,
    ConfidenceEvaluator,
    ConfidenceQueryEngine,
    RoutingLLM,
    get_verdict,
)
from scripted import containment, llm

QUESTION = "When is it open?"
MODES = ["compact", "refine", "tree_summarize", "simple_summarize"]


class Fixed(BaseRetriever):
    def __init__(self, *texts):
        super().__init__()
        self.texts = texts

    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=TextNode(text=text), score=1) for text in self.texts]


def routed(*replies, **options):
    return RoutingLLM(llm=llm(*replies), select="vote", **options)


def engine(model, texts=("Open on Monday.",), mode="compact", streaming=False, **options):
    inner = RetrieverQueryEngine.from_args(Fixed(*texts), llm=model, response_mode=mode, streaming=streaming)
    return ConfidenceQueryEngine(inner, entailer=containment, **options)


async def text_of(response):
    stream = getattr(response, "response_gen", None)
    if hasattr(stream, "__anext__"):
        return "".join([part async for part in stream])
    return "".join(stream) if stream else response.response


@pytest.mark.parametrize(
    ("replies", "reason"),
    [(["Monday"], None), (["Friday"], "unsupported"), (["Monday", "Friday", "Sunday"], "disagreement")],
)
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("mode", MODES)
async def test_every_mode_carries_the_verdict_and_its_nodes(mode, streaming, replies, reason):
    ours = engine(routed(*replies), mode=mode, streaming=streaming)
    for response in (ours.query(QUESTION), await ours.aquery(QUESTION)):
        assert (response.metadata["verdict"]["reason"], len(response.source_nodes)) == (reason, 1)
        assert await text_of(response) == ("I don't know." if reason else "Monday")


@pytest.mark.parametrize("streaming", [False, True])
def test_nothing_retrieved_is_its_own_reason(streaming):
    model = routed("Monday")
    response = engine(model, texts=(), streaming=streaming).query(QUESTION)
    assert (str(response), get_verdict(response).reason, model.llm.script.calls) == (
        "I don't know.",
        "no_sources",
        [],
    )


@pytest.mark.parametrize("doubted", [0, 1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"min_confidence": 0.6}, {"min_confidence": 0.6, "on_abstain": "raise"}]
)
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_doubted_refine_step_neither_leaks_nor_erases(doubted, options, streaming):
    steps = [["Xa", "Xb", "Xc"] if step == doubted else ["Monday"] * 3 for step in range(3)]
    model = routed(*itertools.chain(*steps), **options)
    ours = engine(model, ["Open on Monday.", "Cats purr.", "Dogs bark."], "refine", streaming)
    for response in (ours.query(QUESTION), await ours.aquery(QUESTION)):
        assert (await text_of(response), get_verdict(response).confidence) == ("Monday", 1)
    prompts = [call["prompt"] for call in model.llm.script.calls]
    assert not re.search("X[abc]|don't know", " ".join(prompts))
    assert "Answer: Monday" in prompts[-1]


def test_repeating_an_answer_makes_it_no_surer():
    model = routed("Monday", "Monday", "Friday", *["Monday"] * 3)
    verdict = get_verdict(engine(model, ["Open on Monday.", "Cats purr."], "refine").query(QUESTION))
    assert (verdict.confidence, verdict.usage.total_tokens) == (2 / 3, 72)


async def test_concurrent_queries_are_kept_apart():
    ours = engine(routed(lambda prompt: (0.01, re.search(r"room (\d+)", prompt)[1])), check_support=False)
    questions = [f"Which floor is room {n} on?" for n in range(20)]
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(ours.query, questions))
    for responses in (threaded, await asyncio.gather(*map(ours.aquery, questions))):
        assert [get_verdict(response).answer for response in responses] == [str(n) for n in range(20)]


async def test_it_can_hand_over_or_raise():
    ours = engine(routed("Friday"), fallback=engine(routed("Monday")))
    assert str(ours.query(QUESTION)) == str(await ours.aquery(QUESTION)) == "Monday"
    with pytest.raises(AbstentionError, match="do not support"):
        engine(routed("Friday"), on_abstain="raise").query(QUESTION)


def test_a_plain_llm_is_an_error():
    with pytest.raises(ValueError, match="Use RoutingLLM"):
        engine(llm("Monday")).query(QUESTION)


CHAT_ENGINES = {
    "simple": lambda model: SimpleChatEngine.from_defaults(llm=model),
    "context": lambda model: ContextChatEngine.from_defaults(Fixed("Open on Monday."), llm=model),
    "condense plus": lambda model: CondensePlusContextChatEngine.from_defaults(
        Fixed("Open on Monday."), llm=model
    ),
    "condense, ungated": lambda model: CondenseQuestionChatEngine.from_defaults(
        engine(model).query_engine, llm=model
    ),
    "condense": lambda model: CondenseQuestionChatEngine.from_defaults(
        engine(model, streaming=True), llm=model
    ),
}


@pytest.mark.parametrize("kind", CHAT_ENGINES)
async def test_chat_engines_give_their_verdict(kind):
    def fresh():
        return CHAT_ENGINES[kind](routed("Monday", "Monday", "Friday"))

    streamed = fresh().stream_chat(QUESTION)
    assert "".join(streamed.response_gen) == "Monday"
    responses = [
        fresh().chat(QUESTION),
        await fresh().achat(QUESTION),
        streamed,
        await fresh().astream_chat(QUESTION),
    ]
    assert "".join([part async for part in responses[-1].async_response_gen()]) == "Monday"
    assert [get_verdict(response).votes for response in responses] == [2] * 4


@pytest.mark.parametrize("kind", ["condense plus", "condense"])
@pytest.mark.parametrize("on_abstain", ["message", "raise"])
@pytest.mark.parametrize(
    ("rewrites", "queries"), [("123", ["1", "2", "3"]), (["I don't know."] * 3, ["And then?"])]
)
async def test_a_doubted_rewrite_of_a_follow_up_is_still_searched_for(
    kind, on_abstain, rewrites, queries, monkeypatch
):
    searched, retrieve = [], Fixed._retrieve
    monkeypatch.setattr(
        Fixed, "_retrieve", lambda *given: searched.append(given[1].query_str) or retrieve(*given)
    )
    model = routed(*rewrites, "Monday", "Friday", "Sunday", min_confidence=0.6, on_abstain=on_abstain)
    history = [ChatMessage(role="user", content="Hi"), ChatMessage(role="assistant", content="Hello")]
    with contextlib.suppress(AbstentionError):
        assert str(await CHAT_ENGINES[kind](model).achat("And then?", history)) == "I don't know."
    [query] = searched
    assert (query in queries, len(model.llm.script.calls)) == (True, 6)


async def test_the_evaluator_works_in_a_batch():
    model = routed(lambda prompt: "Monday" if "open?" in prompt else "Friday")
    runner = BatchEvalRunner({"confidence": ConfidenceEvaluator(entailer=containment)})
    for target in (engine(model), engine(model).query_engine):
        results = (await runner.aevaluate_queries(target, [QUESTION, "When is it shut?"]))["confidence"]
        assert [(result.passing, result.score) for result in results] == [(True, 1), (False, 0)]
    strings = await runner.aevaluate_response_strs([QUESTION], ["Monday"], [["Open on Monday."]])
    assert strings["confidence"][0].passing
    assert (await ConfidenceEvaluator().aevaluate(QUESTION, "Monday")).invalid_result


@pytest.mark.parametrize("doubted", [0, 1])
@pytest.mark.parametrize("streaming", [False, True])
async def test_refining_is_safe_with_our_llm_alone(doubted, streaming):
    steps = [["Xa", "Xb", "Xc"] if step == doubted else ["Monday"] * 3 for step in range(2)]
    model = routed(*itertools.chain(*steps), min_confidence=0.6)
    plain = engine(model, ["Open on Monday.", "Cats purr."], "refine", streaming).query_engine
    for ask in (lambda text: asyncio.to_thread(plain.query, text), plain.aquery):
        response = await ask(QUESTION)
        assert (await text_of(response), get_verdict(response).confidence) == ("Monday", 1)
    assert not re.search("X[abc]|don't know", " ".join(call["prompt"] for call in model.llm.script.calls))


@pytest.mark.parametrize(
    ("leaves", "root", "confidence"),
    [("123456", "111", None), ("112111", "111", 2 / 3), ("123111", "111", 1), ("111111", "123", None)],
)
def test_a_tree_is_no_surer_than_its_leaves(leaves, root, confidence):
    model = RoutingLLM(llm=llm(*leaves, *root, window=400), select="vote")
    ours = engine(model, ["Cats purr. " * 50, "Dogs bark. " * 50], "tree_summarize", check_support=False)
    verdict = get_verdict(ours.query("How many?"))
    assert (None if verdict.abstained else verdict.confidence, len(model.llm.script.calls)) == (confidence, 9)


def test_a_rerankers_verdict_does_not_vouch_for_a_plain_llm():
    rerank = LLMRerank(llm=routed("Doc: 1, Relevance: 9"))
    inner = RetrieverQueryEngine.from_args(Fixed("Open."), llm=llm("Friday"), node_postprocessors=[rerank])
    with pytest.raises(ValueError, match="Use RoutingLLM"):
        ConfidenceQueryEngine(inner, check_support=False).query(QUESTION)


def test_a_sub_answer_is_not_its_own_evidence():
    plan = '```json\n{"items": [{"sub_question": "When?", "tool_name": "hours"}]}\n```'
    model = routed(lambda prompt: plan if "sub-questions" in prompt else "Friday")
    tool = QueryEngineTool.from_defaults(engine(model).query_engine, name="hours", description="Hours")
    planner = LLMQuestionGenerator.from_defaults(llm=model)
    inner = SubQuestionQueryEngine.from_defaults([tool], model, planner, verbose=False, use_async=False)
    assert (
        get_verdict(ConfidenceQueryEngine(inner, entailer=containment).query(QUESTION)).reason
        == "unsupported"
    )
