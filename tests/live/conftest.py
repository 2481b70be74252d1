import os
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

MODELS = Path(os.environ.get("MODELS", Path(__file__).parents[2] / ".models")).absolute()
START_WITHIN_S = 120


class LlamaServer:
    """The real llama-server with SmolLM2-135M. It tests plumbing: never assert on its strategy."""

    model = "SmolLM2-135M-Instruct"

    def __init__(self, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/v1"
        command = [MODELS / "llama/bin/llama-server", "--model", MODELS / "smollm2-135m.gguf"]
        flags = f"--host 127.0.0.1 --port {port} -c 8192 -np 1 -t 2 --offline --no-ui"
        self._process = subprocess.Popen([*command, *flags.split()], stdout=log, stderr=log)

    def wait_until_ready(self):
        deadline = time.monotonic() + START_WITHIN_S
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError), build_opener(ProxyHandler({})).open(f"{self.url}/models"):
                return
            time.sleep(0.2)
        pytest.fail("llama-server did not start. See llama.log in the test's folder.")

    def stop(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def llama(tmp_path):
    with (tmp_path / "llama.log").open("wb") as log:
        server = LlamaServer(log)
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.stop()
