"""Servers on loopback, for the length of a test."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request

import uvicorn


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def health(url):
    try:
        with urllib.request.urlopen(url.removesuffix("/v1") + "/health", timeout=5) as response:
            return response.read()
    except OSError:
        return None


@contextlib.contextmanager
def in_thread(app):
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning", proxy_headers=False))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        until(lambda: server.started)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def in_process(*arguments, cwd=None):
    """Runs `python -m ... --port P`. Gives its URL, the process, and a function that reads its output."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/v1"
    command = [sys.executable, "-m", *map(str, arguments), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile("w") as log:

        def output():
            with open(log.name) as file:
                return file.read()

        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=cwd)
        try:
            until(lambda: process.poll() is not None or health(url), 300)
            assert process.poll() is None, output()
            yield url, process, output
        finally:
            process.kill()
            process.wait()
