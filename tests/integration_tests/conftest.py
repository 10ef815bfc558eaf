import json
import shutil

import pytest
from huggingface_hub import snapshot_download

import servers
from real import GRANITE
from routing_core.options import LocalOptions, ServeOptions
from routing_core.serving.app import create_app


@pytest.fixture(scope="session")
def served():
    """The base URL of our own server."""
    with servers.in_thread(create_app(LocalOptions(model=GRANITE), ServeOptions())) as url:
        yield url


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The base URL of someone else's OpenAI-compatible server, which ignores `n`."""
    folder = tmp_path_factory.mktemp("server")
    _with_tool_parser(folder / "granite")
    with servers.in_process("transformers.cli.transformers", "serve", "granite", cwd=folder) as (url, _, _):
        yield url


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
