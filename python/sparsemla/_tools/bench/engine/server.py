"""Starts an engine's server on the loopback interface, and sends it prompts."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from sparsemla._tools.errors import CommandError

HOST = "127.0.0.1"
COMMANDS = {
    "vllm": ["-m", "vllm.entrypoints.cli.main", "serve"],
    "sglang": ["-m", "sglang.launch_server", "--model-path"],
}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": HOST, "SGLANG_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "NO_PROXY": HOST, "no_proxy": HOST, "SPARSEMLA_SHADOW": "",
}  # fmt: skip
_SECONDS_TO_STOP = 30


class Client:
    def __init__(self, engine: str, port: int, timeout: float) -> None:
        self._engine, self._url, self._timeout = engine, f"http://{HOST}:{port}", timeout
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def is_ready(self) -> bool:
        try:
            with self._open(f"{self._url}/health", timeout=self._timeout):
                return True
        except OSError:
            return False

    def seconds_for(self, prompts: list[list[int]], tokens: int) -> float:
        """From sending the prompts, as one request, until each has its new tokens."""
        greedy = {"temperature": 0, "ignore_eos": True}
        if self._engine == "vllm":
            seconds, reply = self._post("/v1/completions", {"prompt": prompts, "max_tokens": tokens, **greedy})
            count = reply["usage"]["completion_tokens"]
        else:
            sampling = {"max_new_tokens": tokens, **greedy}
            seconds, reply = self._post("/generate", {"input_ids": prompts, "sampling_params": sampling})
            count = sum(result["meta_info"]["completion_tokens"] for result in reply)
        if count != tokens * len(prompts):
            raise CommandError(f"{self._engine} gave {count} tokens where {tokens * len(prompts)} were asked for")
        return seconds

    def _post(self, path: str, body: dict[str, Any]) -> tuple[float, Any]:
        request = urllib.request.Request(
            self._url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        start = time.perf_counter()
        try:
            with self._open(request, timeout=self._timeout) as response:
                reply = response.read()
        except urllib.error.HTTPError as error:
            raise CommandError(
                f"{self._engine} refused a request: {error.read(500).decode(errors='replace')}"
            ) from error
        except OSError as error:
            raise CommandError(f"{self._engine} did not answer: {error}") from error
        return time.perf_counter() - start, json.loads(reply)


@contextlib.contextmanager
def serving(
    engine: str, checkpoint: Path, options: list[str], stages: str, log: BinaryIO, timeout: float
) -> Iterator[Client]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    # The address comes last, where it overrides one among the user's options.
    arguments = [str(checkpoint.resolve()), *options, "--skip-tokenizer-init", "--host", HOST, "--port", str(port)]
    environment = os.environ | _ENVIRONMENT | {"SPARSEMLA_STAGES": stages}
    environment.pop("VLLM_API_KEY", None)
    process = subprocess.Popen(
        [sys.executable, *COMMANDS[engine], *arguments], env=environment, stdin=subprocess.DEVNULL, stdout=log,
        stderr=log, start_new_session=True,
    )  # fmt: skip
    try:
        client, deadline = Client(engine, port, timeout), time.monotonic() + timeout
        while not client.is_ready():
            if process.poll() is not None:
                raise CommandError(f"{engine} ended with status {process.returncode} as it started")
            if time.monotonic() > deadline:
                raise CommandError(f"{engine} was not ready after --timeout {timeout:g} s")
            time.sleep(0.1)
        yield client
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
        finally:
            # A worker that outlived the server would keep the GPU's memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
