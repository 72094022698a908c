"""The real server on a loopback port, with the official clients, for the server's tests."""

import json
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import anthropic
import numpy as np
import openai
import pytest
from chatty import HI, loaded
from prometheus_client.parser import text_string_to_metric_families

from cera_wgpu.server import create_app
from cera_wgpu.server.listening import Server, bound, url

KEY, OTHER_KEY = "key-for-tests", "another-key"
PAGE = "http://localhost:3000"
CHAT = {"model": "tiny", "messages": HI, "temperature": 0}
TEXT = {"model": "tiny", "temperature": 0}
ENDLESS = {**TEXT, "prompt": "a", "max_tokens": 100, "logit_bias": {"97": 100}}
# For each route that generates, the name of its limit on a reply, and the fields that send it a text.
ROUTES = {
    "/v1/completions": ("max_tokens", lambda text: {"prompt": text}),
    "/v1/chat/completions": ("max_tokens", lambda text: {"messages": [{"role": "user", "content": text}]}),
    "/v1/responses": ("max_output_tokens", lambda text: {"input": text}),
    "/v1/messages": ("max_tokens", lambda text: {"messages": [{"role": "user", "content": text}]}),
}


def body_for(route, text="hi", length=1, **fields):
    limit, prompt = ROUTES[route]
    return {**TEXT, **prompt(text), limit: length, **fields}


def client_of(base, kind=openai.OpenAI, key=KEY):
    return kind(base_url=base, api_key=key, max_retries=0, timeout=120)


def anthropic_of(client, kind=anthropic.Anthropic, key=KEY):
    return client_of(str(client.base_url).removesuffix("/v1/"), kind, key)


@contextmanager
def running(app):
    ready = threading.Event()
    server = Server(app, ready.set)
    with bound("127.0.0.1", 0) as listener, client_of(url(listener)) as client:
        thread = threading.Thread(target=server.run_on, args=[listener])
        thread.start()
        try:
            assert ready.wait(60)
            yield server, client
        finally:
            server.should_exit = True
            thread.join()


def serving(model):
    guards = {"api_keys": [KEY, OTHER_KEY], "allow_origins": [PAGE], "allow_hosts": ["Proxy.test"]}
    return running(create_app({"tiny": model}, **guards))


def fetch(client, route, body=None, method=None, **headers):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    headers = {"Authorization": f"Bearer {KEY}"} | {k.replace("_", "-"): v for k, v in headers.items()}
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), route, data, headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def events(response):
    """Returns a stream's events, each of which has to be named for its type."""
    pairs = [part.split("\n") for part in response.text.removesuffix("\n\n").split("\n\n")]
    found = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in found]
    return found


def metric(client, name, **labels):
    families = text_string_to_metric_families(fetch(client, "/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def paused():
    """No step runs meanwhile."""
    with loaded().engine._lock:
        yield


class Script:
    """Allows only the next of some ids, for as long as the request's own grammar allows that."""

    def __init__(self, ids, grammar):
        self.ids, self.grammar = list(ids), grammar

    def mask(self):
        bits = np.zeros(-(-loaded().vocabulary // 32), np.uint32)
        bits[self.ids[0] // 32] = 1 << self.ids[0] % 32
        allowed = self.grammar.mask() if self.grammar else bits
        return bits if (bits & allowed[: len(bits)]).any() else allowed

    def accept(self, id):
        if self.grammar:
            self.grammar.accept(id)
        self.ids = (self.ids[1:] or self.ids) if id == self.ids[0] else self.ids[-1:]


@pytest.fixture(scope="module", name="client")
def client_fixture():
    with serving(loaded()) as (_, client):
        yield client


@pytest.fixture(name="says")
def says_fixture(monkeypatch):
    """`says(text)` has the model give that reply from now on. It returns a list that gets each prompt."""
    model, prompts = loaded(), []
    real = model.prompter.generation

    def says(text):
        def generation(prompt, *arguments):
            prompts.append(model.detokenize(prompt.ids))
            made = real(prompt, *arguments)
            ids = [*model.tokenize(text), model.tokenizer.eos]
            made.sequence.constraint = Script(ids, made.sequence.constraint)
            return made

        monkeypatch.setattr(model.prompter, "generation", generation)
        return prompts

    return says
