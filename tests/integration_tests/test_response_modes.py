"""A real index and model through each of LlamaIndex's ways to build an answer."""

import pytest
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.huggingface import HuggingFaceEmbedding

from llama_index_routing import ConfidenceQueryEngine, NoisyCoconutLLM, get_verdict
from real import GRANITE, MINILM

FACTS = ["The Harbour Bridge was designed by Ana Ruiz and opened in 1932.", "The library closes at six."]


@pytest.fixture(scope="module")
def index():
    documents = [Document(text=fact) for fact in FACTS]
    return VectorStoreIndex.from_documents(documents, embed_model=HuggingFaceEmbedding(MINILM))


@pytest.mark.parametrize(
    ("mode", "streaming"),
    [("compact", True), ("refine", True), ("tree_summarize", False), ("simple_summarize", False)],
)
async def test_it_answers_only_what_the_documents_cover(index, mode, streaming):
    llm = NoisyCoconutLLM(model=GRANITE, seed=0, max_new_tokens=32)
    engine = ConfidenceQueryEngine(index.as_query_engine(llm=llm, response_mode=mode, streaming=streaming))
    covered = engine.query("Who designed the Harbour Bridge?")
    assert "Ana Ruiz" in str(covered)
    assert (get_verdict(covered).support > 0.5, len(covered.source_nodes)) == (True, 2)
    absent = await engine.aquery("What is the capital of France?")
    assert get_verdict(absent).abstained
    assert str(await absent.get_response() if streaming else absent) == "I don't know."
