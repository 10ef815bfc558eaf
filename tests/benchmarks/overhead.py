"""Our own time around a model: reading replies, and each interface on a model that takes no time.

python tests/benchmarks/overhead.py
"""

import asyncio
import functools
import pathlib
import random
import statistics
import sys
import time

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "support"))

from llama_index.core.llms import ChatMessage

from langchain_routing import ChatRouting, ConfidenceGate, with_routing
from llama_index_routing import RoutingLLM
from routing_core import vote
from scripted import chat, llm


def milliseconds(call, repeats=100):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


rng = random.Random(0)
SHORT = {
    "How many?": ["42", "The answer is 42.", "So there are 41 of them.", r"\boxed{42}", "Forty-two"],
    "Which?\nA. tin\nB. zinc": ["B", "Answer: B", "It is zinc.", "(A)", "The answer is A."],
    "Which city?": ["Paris", "It is Paris.", "Lyon", "The city is Paris.", "Nice"],
}
for question, replies in SHORT.items():
    took = milliseconds(lambda: vote(replies, f"{rng.random()} {question}"))  # noqa: B023
    print(f"vote, five short replies to {question[:9]!r}: {took:.2f} ms")

LONG = {"prose": " ".join(f"Step {n} gives {rng.randrange(999)} parts." for n in range(9000))}
for piece in (
    "1",
    "1,",
    "1 ",
    "a",
    "a ",
    " ",
    "\n",
    "*",
    "$",
    "(",
    "{",
    "[",
    '"',
    "\\boxed{",
    "Answer: ",
    "<think>",
    "```",
    "-",
):
    LONG[repr(piece)] = "".join(piece + "b" * (rng.random() < 0.01) for _ in range(100_000))
for question in (*SHORT, "Explain."):
    times = {
        name: milliseconds(
            functools.partial(
                vote, [f"{text[:100_000]} {n}" for n in "12"], question, entailer=lambda *_: (0, 0)
            ),
            1,
        )
        / 2
        for name, text in LONG.items()
    }
    worst = max(times, key=times.get)
    print(
        f"vote, a 100 kB reply to {question[:9]!r}: prose {times['prose']:.0f} ms, "
        f"worst {times[worst]:.0f} ms ({worst})"
    )

wait = asyncio.new_event_loop().run_until_complete
messages = [ChatMessage(content="How many?")]
for k in (3, 10):
    for delay in (0.0, 0.2):
        inner, other = chat((delay, "42")), llm((delay, "42"))
        model, wrapped, runnable = (
            ChatRouting(llm=inner, k=k),
            RoutingLLM(llm=other, k=k),
            with_routing(inner, k),
        )
        calls = {
            "ChatRouting.invoke": (lambda m: m.invoke("How many?"), model, inner),
            "ChatRouting.ainvoke": (lambda m: wait(m.ainvoke("How many?")), model, inner),
            "with_routing.invoke": (lambda m: m.invoke("How many?"), runnable, inner),
            "ConfidenceGate.invoke": (lambda m: m.invoke("How many?"), ConfidenceGate(model), inner),
            "RoutingLLM.chat": (lambda m: m.chat(messages), wrapped, other),
            "RoutingLLM.achat": (lambda m: wait(m.achat(messages)), wrapped, other),
        }
        for name, (call, ours, plain) in calls.items():
            both = [milliseconds(lambda: call(target), 3 if delay else 100) for target in (ours, plain)]  # noqa: B023
            own = f"{both[0]:.2f} ms in all, {both[0] - k * both[1]:.2f} beyond the k calls"
            figure = f"{both[0] / both[1]:.3f} times one 200 ms call" if delay else own
            print(f"{name}, k={k}: {figure}")
