import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from huggingface_hub import snapshot_download

from real import GRANITE


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The base URL of a real OpenAI-compatible server, which ignores `n`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("server")
    _with_tool_parser(folder / "granite")
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", "granite"]
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output, cwd=folder
        )
    try:
        while process.poll() is None and not _healthy(port):
            time.sleep(0.5)
        assert process.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


def _with_tool_parser(folder):
    """The server reads a model's tool calls only if its tokenizer says how they are written."""
    shutil.copytree(snapshot_download(GRANITE, allow_patterns=["*.json", "*.jinja", "*.safetensors"]), folder)
    calls = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
        "fields": {"tool_calls": calls, "content": {"close": "<|end_of_text|>", "content": "text"}},
    }
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "response_template": template}))


def _healthy(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False
