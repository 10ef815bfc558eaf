import numpy as np
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField, RunnableLambda, RunnableParallel, RunnablePassthrough
from langchain_core.runnables.history import RunnableWithMessageHistory

from langchain_routing import AbstentionError, ChatRouting, ConfidenceGate, get_verdict, with_routing
from routing_core import DependentSamplesError
from scripted import chat, containment

PROMPT = ChatPromptTemplate.from_template("{question}")
ASK = {"question": "How many?"}


def routed(*replies):
    return ChatRouting(llm=chat(*replies), select="vote")


async def test_a_chain_keeps_its_own_output_type():
    inner = chat('{"n": 1}', '{"n": 2}', '{"n": 1}', temperature=0)
    chain = with_routing(PROMPT | inner | JsonOutputParser())
    assert chain.invoke(ASK) == await chain.ainvoke(ASK) == {"n": 1}
    assert {call["temperature"] for call in inner.script.calls} == {0.7}


def test_a_text_llm_gives_text_and_its_verdict_on_request():
    assert with_routing(FakeListLLM(responses=["5"])).invoke("How many?") == "5"
    result = with_routing(PROMPT | chat(*"556") | StrOutputParser(), include_verdict=True).invoke(ASK)
    assert (result["output"], get_verdict(result).votes, get_verdict(result).usage.total_tokens) == (
        "5",
        2,
        36,
    )


def test_an_abstention_takes_the_outputs_type_or_raises():
    strict = {"min_confidence": 1, "select": "vote"}
    assert with_routing(chat(*"123") | StrOutputParser(), **strict).invoke("Q?") == "I don't know."
    assert with_routing(chat(*"123"), **strict).invoke("Q?").text == "I don't know."
    with pytest.raises(AbstentionError):
        with_routing(chat(*"123") | JsonOutputParser(), **strict).invoke("Q?")


def test_a_parser_does_not_hide_that_a_reply_was_cut_off():
    inner = chat(AIMessage("1", response_metadata={"finish_reason": "length"}))
    assert get_verdict(with_routing(inner | StrOutputParser(), include_verdict=True).invoke("Q?")).votes == 0


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"seed": 1}, {"cache": InMemoryCache()}])
@pytest.mark.parametrize("hide", ["closure", "container"])
def test_a_fixed_model_that_no_copy_can_reach_is_an_error(fields, hide):
    inner = chat(*"123", **fields)
    inner.invoke("Q?")
    held = [inner]
    hidden = (lambda text: inner.invoke(text)) if hide == "closure" else (lambda text: held[0].invoke(text))
    with pytest.raises(DependentSamplesError, match="inside a function"):
        with_routing(RunnableLambda(hidden)).invoke("Q?")


def test_a_temperature_fixed_through_the_config_is_an_error():
    inner = chat("1").configurable_fields(temperature=ConfigurableField(id="heat"))
    with pytest.raises(DependentSamplesError, match="temperature"):
        with_routing(inner).invoke("Q?", {"configurable": {"heat": 0}})


async def test_the_gate_passes_replaces_or_raises():
    assert (routed(*"112") | ConfidenceGate() | StrOutputParser()).invoke("Q?") == "1"
    withheld = await (routed(*"112") | ConfidenceGate(min_confidence=1)).ainvoke("Q?")
    assert (withheld.text, get_verdict(withheld).reason) == ("I don't know.", "disagreement")
    with pytest.raises(AbstentionError):
        (routed(*"123") | ConfidenceGate(on_abstain="raise")).invoke("Q?")


def test_a_gate_never_releases_what_was_withheld():
    chain = routed(*"112") | ConfidenceGate(min_confidence=1) | ConfidenceGate(min_confidence=0)
    assert chain.invoke("Q?").text == "I don't know."


@pytest.mark.parametrize("on_abstain", ["message", "raise"])
async def test_the_gate_hands_the_original_input_to_a_stronger_model(on_abstain):
    strong = chat("strong")
    weak = ChatRouting(llm=chat(*"123"), select="vote", min_confidence=0.5, on_abstain=on_abstain)
    gate = ConfidenceGate(weak, fallback=strong)
    assert gate.invoke("Why?").text == (await gate.ainvoke("Why?")).text == "strong"
    assert [call["prompt"] for call in strong.script.calls] == ["Why?"] * 2


async def test_a_gate_around_a_chain_streams_nothing_withheld():
    gate = ConfidenceGate(PROMPT | routed("111", "222", "333") | StrOutputParser())
    chunks = [event["data"]["chunk"] async for event in gate.astream_events(ASK) if "chunk" in event["data"]]
    assert set(chunks) <= {"I don't know."}
    assert list(gate.stream(ASK)) == ["I don't know."]


@pytest.mark.parametrize(
    ("documents", "reason"),
    [(["Open on Monday."], None), (["Cats purr."], "unsupported"), ([], "no_sources")],
)
def test_the_gate_checks_support_in_both_positions(documents, reason):
    value = {"question": "When is it open?", "context": [Document(text) for text in documents]}
    answer = PROMPT | routed("Monday")
    assert get_verdict(ConfidenceGate(answer, entailer=containment).invoke(value)).reason == reason
    result = (RunnablePassthrough.assign(answer=answer) | ConfidenceGate(entailer=containment)).invoke(value)
    assert (get_verdict(result).reason, result["context"]) == (reason, value["context"])
    assert result["answer"].text == ("I don't know." if reason else "Monday")


class Fixed(BaseRetriever):
    texts: list[str]

    def _get_relevant_documents(self, query):
        return [Document(text) for text in self.texts]


@pytest.mark.parametrize(
    ("texts", "passes"), [(["Open on Monday."], True), (["Cats purr."], False), ([], False)]
)
async def test_the_gate_checks_support_in_what_the_chain_retrieved(texts, passes):
    inputs = {"context": Fixed(texts=texts) | str, "question": RunnablePassthrough()}
    chain = inputs | PROMPT | routed("Monday") | StrOutputParser()
    gate, question = ConfidenceGate(chain, entailer=containment), "When is it open?"
    assert {gate.invoke(question), await gate.ainvoke(question)} == {"Monday" if passes else "I don't know."}
    assert ConfidenceGate(chain, check_support=False).invoke(question) == "Monday"


def test_the_gate_fails_closed_without_a_verdict():
    with pytest.raises(ValueError, match="carries no verdict"):
        (chat("1") | ConfidenceGate()).invoke("Q?")
    with pytest.raises(ValueError, match="original input"):
        ConfidenceGate(fallback=chat("1"))


@pytest.mark.parametrize("name", ["answer", "count"])
@pytest.mark.parametrize("parser", [RunnablePassthrough(), StrOutputParser(), JsonOutputParser()])
def test_a_sure_call_beside_the_answer_does_not_vouch_for_it(name, parser):
    chain = RunnableParallel(**{name: routed(*"123") | parser}, topic=routed((0.05, '"sums"')) | parser)
    with pytest.raises(AbstentionError):
        ConfidenceGate(chain, on_abstain="raise").invoke("How many?")


def test_the_gate_judges_the_call_that_wrote_the_output():
    rewrite = routed(*"123") | StrOutputParser()
    assert ConfidenceGate(rewrite | routed('{"n": 7}') | JsonOutputParser()).invoke("Q?") == {"n": 7}
    with pytest.raises(ValueError, match="gave no verdict"):
        ConfidenceGate(routed("1") | StrOutputParser() | chat("2") | StrOutputParser()).invoke("Q?")


def test_a_rewrite_that_is_kept_beside_the_answer_is_not_judged():
    rewrite, answer = (PROMPT | routed(*replies) | StrOutputParser() for replies in ("123", "7"))
    chain = RunnablePassthrough.assign(query=rewrite).assign(answer=answer)
    assert ConfidenceGate(chain).invoke(ASK)["answer"] == "7"
    unchecked = RunnableParallel(answer=PROMPT | chat("7") | StrOutputParser(), topic=answer)
    with pytest.raises(ValueError, match="gave no verdict"):
        ConfidenceGate(unchecked).invoke(ASK)


async def test_a_doubtful_part_of_a_joined_output_withholds_it():
    doubtful, sure = (routed(*replies) | StrOutputParser() for replies in ("123", [(0.05, "7")]))
    beside = RunnableParallel(a=doubtful | (lambda text: int(text) * 100), b=sure) | str
    in_turn = RunnableLambda(lambda text: f"{doubtful.invoke(text)} and {sure.invoke(text)}")
    for gate in map(ConfidenceGate, (beside, in_turn)):
        assert gate.invoke("How many?") == await gate.ainvoke("How many?") == "I don't know."


def test_the_gate_replaces_a_parsed_answer_beside_its_context():
    chain = RunnablePassthrough.assign(answer=PROMPT | routed(*"123") | StrOutputParser())
    assert ConfidenceGate(chain).invoke({**ASK, "context": "Four."})["answer"] == "I don't know."


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_withheld_answer_cannot_be_stored_in_a_history():
    history, thread = InMemoryChatMessageHistory(), {"configurable": {"session_id": "1"}}
    with pytest.raises(ValueError, match="inside the history wrapper"):
        ConfidenceGate(RunnableWithMessageHistory(routed(*"123"), lambda _: history) | StrOutputParser())
    RunnableWithMessageHistory(ConfidenceGate(routed(*"123")), lambda _: history).invoke("Q?", thread)
    assert history.messages[-1].text == "I don't know."


async def test_a_calls_config_chooses_the_wrapped_model_and_its_cache_entry():
    inner = chat("1").configurable_alternatives(ConfigurableField(id="model"), other=chat("2"))
    model, other = ChatRouting(llm=inner, cache=InMemoryCache()), {"configurable": {"model": "other"}}
    replies = [model.invoke("Q?"), model.invoke("Q?", other), await model.ainvoke("R?", other)]
    assert [reply.text for reply in replies] == ["1", "2", "2"]


def test_a_hidden_text_llm_that_answers_from_the_cache_is_an_error(monkeypatch):
    monkeypatch.setattr("langchain_core.globals._llm_cache", InMemoryCache())
    held = [FakeListLLM(responses=["1", "2", "3"])]
    held[0].invoke("Q?")
    with pytest.raises(DependentSamplesError, match="cache"):
        with_routing(lambda text: held[0].invoke(text)).invoke("Q?")


def test_a_misspelt_threshold_in_a_call_is_an_error():
    with pytest.raises(ValueError, match="Did you mean 'min_confidence'"):
        routed(*"123").invoke("Q?", min_confidnce=0.9)


def test_outputs_that_differ_only_out_of_sight_do_not_agree():
    arrays = iter(np.eye(2000)[999:1002])
    assert (
        with_routing(lambda _: next(arrays), include_verdict=True, select="vote")
        .invoke("Q?")["verdict"]
        .votes
        == 1
    )
    pictures = [AIMessage(["Here it is.", {"type": "image", "url": url}]) for url in "abc"]
    assert get_verdict(routed(*pictures).invoke("Draw a cat.")).votes == 1
