"""Five paths against the peers, on the same weights, prompts and token counts.

uv run --group benchmark python tests/benchmarks/speed.py ibm-granite/granite-4.0-350m
"""

import argparse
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
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def measure(name, folder, tokens, repeats, only):
    """Runs in a process of its own, so that the peak memory is this contender's."""
    from transformers import AutoTokenizer

    contender, tokenizer = contenders.ALL[name](folder), AutoTokenizer.from_pretrained(folder)
    result, runs = {}, iter(range(1000))
    contender.ask(question(next(runs)), 4)

    def record(workload, once, times=repeats):
        if not only or workload in only:
            result[workload] = statistics.median(once(next(runs)) for _ in range(times))

    def fifth_turn(run):
        for turns in range(1, 5):
            contender.ask(conversation(run, turns), 1)
        return timed(contender.ask, conversation(run, 5), 1)

    # One call takes the slowest peers up to a minute.
    times = 1 if contender.slow else repeats
    record("short", lambda run: timed(contender.ask, question(run), tokens), times)
    record("rag", lambda run: timed(contender.ask, rag(run, tokenizer), tokens), times)
    result["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    for workload, ask_all in contender.many.items():
        record(workload, lambda run, f=ask_all: timed(f, [question(run, n) for n in range(16)], tokens), 1)
    if contender.many:
        record("fifth turn", fifth_turn, 1)
        record("fifth turn, cold", lambda run: timed(contender.ask, conversation(run, 5), 1), 1)
    return result


def endless_copy(name, folder):
    """The model without an end token, so that every reply has the same length."""
    source = pathlib.Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))
    for file in source.iterdir():
        if file.name.endswith("config.json"):
            settings = json.loads(file.read_text())
            (folder / file.name).write_text(json.dumps({**settings, "eos_token_id": None, "eos_token": None}))
        elif file.is_file() and file.name != "special_tokens_map.json":
            (folder / file.name).symlink_to(file)


def in_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(results):
    ours = results["ours"]

    def best(prefix, workload):
        return min(row[workload] for name, row in results.items() if name.startswith(prefix))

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
    parser.add_argument("--workload", action="append")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        endless_copy(given.model, pathlib.Path(folder))
        results = {}
        for name in given.contender or contenders.ALL:
            if name == "llama.cpp":
                in_process(contenders.write_gguf, folder)
            results[name] = in_process(measure, name, folder, given.tokens, given.repeats, given.workload)
            print(name, {workload: round(value, 2) for workload, value in results[name].items()}, flush=True)
        report(results)
