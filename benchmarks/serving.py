"""Streaming clients of each protocol against `cera-wgpu serve` and llama-server, beside `Model.complete`.

    python benchmarks/serving.py MODEL [--clients 16] [--rounds 3]

MODEL is a GGUF file with a vocabulary, or a shape of model_files.py, such as 8B, for random weights.
llama-server is measured if LLAMA_CPP_PREFIX names the folder that has bin/llama-server. Prompts are random
signs, new in every round, so nothing comes from a cache. A chat's template passes its message on as it is, so
every protocol does the same work. The contenders run one after another, each in a process of its own.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from itertools import starmap
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import model_files

import cera_wgpu as cw

WARM_ROUNDS = 2  # compile the kernels, and bring the GPU's clock up
START_SECONDS = 300
SIGNS = "!#$%&()*+-/;=?@^_|~"  # each is one token in the vocabulary of model_files.py
TEMPLATE = "{{ messages[-1].content }}"
COMPLETIONS = "/v1/completions"
_USAGE = {"stream_options": {"include_usage": True}}
# For each route, the fields for a prompt and a reply's length.
ROUTES: dict[str, Callable[[str, int], dict[str, Any]]] = {
    COMPLETIONS: lambda text, length: {"prompt": text, "max_tokens": length, **_USAGE},
    "/v1/chat/completions": lambda text, length: {"messages": _chat(text), "max_tokens": length, **_USAGE},
    "/v1/responses": lambda text, length: {"input": text, "max_output_tokens": length},
    "/v1/messages": lambda text, length: {"messages": _chat(text), "max_tokens": length},
}

Figures = dict[str, float]


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


class Load(NamedTuple):
    clients: int = 16
    prompt: int = 128
    reply: int = 64
    rounds: int = 3

    @property
    def context(self) -> int:
        return self.clients * -(-(self.prompt + self.reply + 1) // 256) * 256

    def prompts(self, seed: str) -> Iterator[list[str]]:
        """A tokenizer adds two tokens: BOS and a space."""
        rng = random.Random(seed)
        for _ in range(WARM_ROUNDS + self.rounds):
            yield ["".join(rng.choices(SIGNS, k=self.prompt - 2)) for _ in range(self.clients)]


class Stream(NamedTuple):
    sent: float
    arrivals: list[float]  # of the events that carry a token
    tokens: int


async def stream(port: int, route: str, prompt: str, length: int) -> Stream:
    body = json.dumps(ROUTES[route](prompt, length) | {"temperature": 0, "stream": True}).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
    sent, events = time.perf_counter(), []
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n".encode() + body)
    if b" 200 " not in await reader.readuntil(b"\r\n\r\n"):
        raise RuntimeError(f"the server refused the request: {await reader.read(500)!r}")
    pending = b""
    while size := int(await reader.readline(), 16):  # HTTP's chunks
        *whole, pending = (pending + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
        events += [(time.perf_counter(), event) for event in whole if b"data: {" in event]
    writer.close()
    arrivals, tokens = [], None
    for at, event in events:
        match last := json.loads(event.partition(b"data: ")[2]):
            case {"usage": {"completion_tokens": count} | {"output_tokens": count}} | {
                "response": {"usage": {"output_tokens": count}}
            }:
                tokens = count
            case {"choices": [_]} | {"type": "content_block_delta" | "response.output_text.delta"}:
                arrivals.append(at)
    if tokens is None:
        raise RuntimeError(f"the stream failed: {last}")
    return Stream(sent, arrivals, tokens)


async def clients(port: int, route: str, load: Load) -> Figures:
    """Returns the best round's new tokens/s, prompts included, and all rounds' waits in milliseconds."""
    rates, firsts, gaps = [], [], []
    for number, prompts in enumerate(load.prompts(route)):
        start = time.perf_counter()
        streams = await asyncio.gather(*(stream(port, route, prompt, load.reply) for prompt in prompts))
        if number >= WARM_ROUNDS:
            rates.append(sum(s.tokens for s in streams) / (time.perf_counter() - start))
            firsts += [s.arrivals[0] - s.sent for s in streams if s.arrivals]
            gaps += [later - earlier for s in streams for earlier, later in zip(s.arrivals, s.arrivals[1:])]
    result = {"tokens/s": max(rates)}
    for name, waits in ("first token", firsts), ("between tokens", gaps):
        percentiles = statistics.quantiles(waits, n=100, method="inclusive")
        result |= {f"{name}, median": 1e3 * percentiles[49], f"{name}, p99": 1e3 * percentiles[98]}
    return result


@contextmanager
def serving(command: list[Any], environment: Mapping[str, str]) -> Iterator[int]:
    """Starts a server on a free port, and gives the port once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(words, env={**os.environ, **environment}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{words[0]} did not start")
                time.sleep(0.2)
            yield port
        except Exception as error:
            log.seek(0)
            error.add_note(log.read()[-2000:].decode(errors="replace"))
            raise
        finally:
            process.kill()
            process.wait()


def healthy(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def ours(path: Path, load: Load, environment: Mapping[str, str]) -> Iterator[tuple[str, Figures]]:
    command = [sys.executable, "-m", "cera_wgpu", "serve", path, "--context", load.context]
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder, "chat.jinja")).write_text(TEMPLATE)
        with serving([*command, "--chat-template", template], environment) as port:
            for route in ROUTES:
                yield route, asyncio.run(clients(port, route, load))


def llama_server(program: Path, path: Path, load: Load, environment: Mapping[str, str]) -> Figures:
    command = [program, "-m", path, "-c", load.context]
    command += ["-np", load.clients, "-fa", "on", "-ngl", 99, "--cache-ram", 0, "--no-webui"]
    with serving(command, environment) as port:
        return asyncio.run(clients(port, COMPLETIONS, load))


def complete(path: Path, load: Load, environment: Mapping[str, str]) -> Figures:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return {"tokens/s": process.submit(_complete, path, load, dict(environment)).result()}


def _complete(path: Path, load: Load, environment: dict[str, str]) -> float:
    os.environ.update(environment)
    device = cw.Device(route=os.environ.get("CERA_WGPU_ROUTE") or "fastest")  # as `serve` opens it
    model, rates = cw.llm.load(path, context=load.context, device=device), []
    for prompts in load.prompts(COMPLETIONS):
        start = time.perf_counter()
        replies = model.complete(prompts, load.reply)
        rates.append(sum(len(reply.ids) for reply in replies) / (time.perf_counter() - start))
    return max(rates[WARM_ROUNDS:])


def rows(path: Path, load: Load = Load(), environment: Mapping[str, str] = {}) -> Iterator[dict[str, Any]]:  # noqa: B008
    """Yields each contender's figures. `environment` is added to that of their processes."""
    best = complete(path, load, environment)

    def row(name: str, figures: Figures) -> dict[str, Any]:
        figures = figures | {"% of complete": 100 * figures["tokens/s"] / best["tokens/s"]}
        return {"contender": name} | {key: round(value, 2) for key, value in figures.items()}

    yield row("complete", best)
    yield from starmap(row, ours(path, load, environment))
    if (prefix := os.environ.get("LLAMA_CPP_PREFIX")) and (peer := Path(prefix, "bin/llama-server")).exists():
        yield row("llama-server", llama_server(peer, path, load, environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    for name, default in Load._field_defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        is_shape = args.model in model_files.DESIGNS
        path = model_files.written([args.model], Path(folder))[args.model] if is_shape else Path(args.model)
        for row in rows(path, Load(*(getattr(args, name) for name in Load._fields))):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
