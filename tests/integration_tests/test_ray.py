"""The documented config on a local Ray, with CPU replicas in place of GPU ones."""

import json
import os
import pathlib
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import yaml

import servers
from real import SMOL
from routing_core.cli import main

CONFIG = pathlib.Path(__file__).parents[2] / "docs/ray-serve.yaml"


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Ray would otherwise copy the project, and install it again for each worker.
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray's own ports on loopback.
    import ray
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    config = yaml.safe_load(CONFIG.read_text())
    config["http_options"]["port"] = port = servers.free_port()
    [application] = config["applications"]
    application["args"] = {"model": SMOL, "answer": "span"}
    [deployment] = application["deployments"]
    deployment["ray_actor_options"] = {"num_cpus": 1}
    deployment["autoscaling_config"] |= {"min_replicas": 2, "max_replicas": 2}
    ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=10**8)
    try:
        serve.start(http_options=config["http_options"])
        _get_global_client().deploy_apps(ServeDeploySchema(**config))
        status = servers.until(lambda: _settled(serve.status().applications.get("routing")), 240)
        assert status.status == "RUNNING", status
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        ray.shutdown()


def _settled(application):
    return application if application and application.status not in ("NOT_STARTED", "DEPLOYING") else None


def replicas():
    children = psutil.Process().children(recursive=True)
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child.pid for child in alive if "ServeReplica" in "".join(child.cmdline())]


def test_killing_a_replica_under_load_loses_no_request(url, tmp_path, capsys):
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=90)
    first, _ = replicas()

    def ask(n):
        if n == 16:
            os.kill(first, signal.SIGKILL)
        messages = [{"role": "user", "content": f"Question {n}"}]
        try:
            return client.chat.completions.create(model="", messages=messages, max_tokens=6).verdict["k"]
        except openai.APIStatusError as error:
            return error.status_code

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(ask, range(48)))
    assert set(results) <= {5, 500, 503}
    assert results.count(5) >= 32

    (tmp_path / "rows.csv").write_text("question,answer\nWho?,Ann\nWhere?,Oslo\n")
    command = ["eval", str(tmp_path / "rows.csv"), "--base-url", url, "--out", str(tmp_path / "run")]
    capsys.readouterr()
    assert main([*command, "--max-new-tokens", "4", "--select", "vote", "--json"]) == 0
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (report["rows"], report["failed"], report["k"]) == (2, 0, 5)
