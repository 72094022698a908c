"""Chromium, and the real application under a prefix. `make test-page` runs these tests."""

import asyncio
import json
import os
import queue
import shutil
import threading
from contextlib import contextmanager

import pytest
from chatty import loaded
from playwright.sync_api import expect, sync_playwright
from served import running
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount

from cera_wgpu.server import create_app

# Chromium takes this name to the loopback address, but treats its pages as it does another machine's.
OTHER_MACHINE = "desktop.test"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    f"--host-resolver-rules=MAP {OTHER_MACHINE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=30_000)


class Script:
    """Answers the chat requests for which a test has written a reply, and passes all others to the server."""

    def __init__(self, app):
        self.app, self.replies, self.requests, self.ended = app, [], [], threading.Event()

    def say(self, text="", reasoning="", end=True):
        """Returns a queue, in which a test can put more deltas, and None to end the reply."""
        deltas = queue.SimpleQueue()
        for delta in [{"reasoning_content": reasoning}, {"content": text}] + [None] * end:
            deltas.put(delta)
        self.replies.append(StreamingResponse(self._events(deltas), media_type="text/event-stream"))
        return deltas

    def refuse(self, status, body):
        self.replies.append(JSONResponse(body, status))

    async def _events(self, deltas):
        def event(**values):
            return f"data: {json.dumps(values, ensure_ascii=False)}\n\n".encode()

        self.ended.clear()
        try:
            while True:
                await asyncio.sleep(0.01)
                if deltas.empty():
                    continue
                if (delta := deltas.get()) is None:
                    break
                if delta == "cut":
                    return
                yield event(**delta) if "error" in delta else event(choices=[{"delta": delta}])
            yield event(choices=[{"delta": {}, "finish_reason": "stop"}])
            yield event(choices=[], usage={"completion_tokens": 7}) + b"data: [DONE]\n\n"
        finally:
            self.ended.set()

    async def __call__(self, scope, receive, send):
        if not (self.replies and scope["path"].endswith("/chat/completions")):
            return await self.app(scope, receive, send)
        self.requests.append(await Request(scope, receive).json())
        await self.replies.pop(0)(scope, receive, send)


@contextmanager
def serving(**options):
    script = Script(create_app({"tiny": loaded(), "other": loaded()}, **options))
    with running(Starlette(routes=[Mount("/llm", script)])) as (_, client):
        script.url = f"http://127.0.0.1:{client.base_url.port}/llm/"
        yield script


@pytest.fixture
def server():
    with serving() as script:
        yield script


@pytest.fixture
def locked_server():
    with serving(api_keys=["key-for-tests"], allow_hosts=[OTHER_MACHINE]) as script:
        script.other_url = script.url.replace("127.0.0.1", OTHER_MACHINE)
        yield script


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install Chromium, or name its program in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if a script does, the policy is broken, or another host is asked."""
    contexts, faults = [], []

    def visit(url, **options):
        contexts.append(context := browser.new_context(**options))
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.on("weberror", lambda error: faults.append(error.error))
        context.on(
            "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
        )
        context.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(server, visit):
    page = visit(server.url)
    expect(page.get_by_label("Model")).to_have_value("tiny")
    return page
