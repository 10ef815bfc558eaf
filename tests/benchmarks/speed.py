"""Five paths against the peers, on the same weights, prompts and token counts.

uv run --group benchmark python tests/benchmarks/speed.py ibm-granite/granite-4.0-350m
"""

import argparse
import itertools
import json
import multiprocessing
import pathlib
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import contenders
from huggingface_hub import snapshot_download

WORKLOADS = ["short", "rag", "peak MB", "one by one", "batch", "ainvoke", "fifth turn", "fifth turn, cold"]
PEOPLE = "Ann Bo Cy Dee Eli Fay Gus Hal Ida Jo Kit Lou Max Ned Oz Pia".split()


def passage(sentences, start=0):
    return " ".join(
        f"In week {n}, {PEOPLE[n % 16]} shipped {n * 37 % 90 + 10} crates from depot {n % 7} to the harbour."
        for n in range(start, start + sentences)
    )


def question(run, n=0):
    # Each opens differently, so that no contender can reuse the prompt of an earlier call.
    asked = (
        f"{PEOPLE[n]} has {12 + n} boxes of {7 + run} pencils, gives away {5 + n} pencils, and shares the "
        "rest among 4 friends. How many does each friend get? Explain your working in full."
    )
    return [{"role": "system", "content": f"{run}{n}. Be helpful."}, {"role": "user", "content": asked}]


def rag(run, tokenizer):
    context = tokenizer.decode(tokenizer.encode(passage(200), add_special_tokens=False)[:1470])
    return [question(run)[0], {"role": "user", "content": f"{context}\n\nWhat did Cy ship, and when?"}]


def conversation(run, turns):
    messages = [{"role": "system", "content": f"{run}. You run a shipping desk. {passage(20, 500)}"}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Tool result: {passage(10, 10 * turn)} Who led?"})
        messages.append({"role": "assistant", "content": f"{PEOPLE[turn]} led. I will fetch the next page."})
    return messages[:-1]


def timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def start(name, folder):
    """Each contender has a process of its own, so that the peak memory is its own."""
    from transformers import AutoTokenizer

    global contender, tokenizer
    contender, tokenizer = contenders.ALL[name](folder), AutoTokenizer.from_pretrained(folder)
    contender.ask(question(999), 16)


def measure(workload, run, tokens, first):
    """None for what this contender does not run, or is too slow to run again."""
    if workload == "peak MB":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 if first else None
    if workload == "short" or (workload == "rag" and not contender.short_only):
        prompt = question(run) if workload == "short" else rag(run, tokenizer)
        return timed(contender.ask, prompt, tokens) if first or not contender.slow else None
    if not contender.many or (workload in contender.many and not first):
        return None
    if workload in contender.many:
        return timed(contender.many[workload], [question(run, n) for n in range(16)], tokens)
    for turns in range(1, 5) if workload == "fifth turn" else ():
        contender.ask(conversation(run, turns), 1)
    return timed(contender.ask, conversation(run, 5), 1)


def endless_copy(name, folder):
    """The model without an end token, so that every reply has the same length."""
    source = pathlib.Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))
    for file in source.iterdir():
        if file.name.endswith("config.json"):
            settings = json.loads(file.read_text())
            (folder / file.name).write_text(json.dumps({**settings, "eos_token_id": None, "eos_token": None}))
        elif file.is_file() and file.name != "special_tokens_map.json":
            (folder / file.name).symlink_to(file)


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def report(results):
    ours = results["ours"]

    def best(prefix, workload):
        return min(
            row[workload] for name, row in results.items() if name.startswith(prefix) and workload in row
        )

    ratios = {}
    for kind in ("short", "rag"):
        ratios[f"time against one reply, {kind}"] = lambda w=kind: ours[w] / results["one reply"][w]
        for peer in ("five replies", "generate", "llama.cpp"):
            ratios[f"speed against {peer}, {kind}"] = lambda w=kind, p=peer: best(p, w) / ours[w]
    for kind in ("batch", "ainvoke"):
        ratios[f"{kind} against one by one"] = lambda w=kind: ours["one by one"] / ours[w]
    ratios["fifth turn against cold"] = lambda: ours["fifth turn, cold"] / ours["fifth turn"]
    ratios["memory against one reply"] = lambda: ours["peak MB"] / results["one reply"]["peak MB"]
    for name, ratio in ratios.items():
        try:
            print(f"{name}: {ratio():.2f}")
        except (KeyError, ValueError):
            print(f"{name}: not run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--contender", action="append", choices=contenders.ALL)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        endless_copy(given.model, pathlib.Path(folder))
        pools = {name: process() for name in given.contender or contenders.ALL}
        if "llama.cpp" in pools:
            with process() as pool:
                pool.submit(contenders.write_gguf, folder).result()
        for name, pool in pools.items():
            pool.submit(start, name, folder).result()
        results, runs = {name: {} for name in pools}, itertools.count()
        for workload in given.workload or WORKLOADS:
            seen = {name: [] for name in pools}
            # In turn, so that a change in the machine's speed falls on all.
            for repeat, (name, pool) in itertools.product(range(given.repeats), pools.items()):
                if value := pool.submit(measure, workload, next(runs), given.tokens, not repeat).result():
                    seen[name].append(value)
                    results[name][workload] = statistics.median(seen[name])
            print(
                workload,
                {name: [round(x, 2) for x in all_] for name, all_ in seen.items() if all_},
                flush=True,
            )
        report(results)
