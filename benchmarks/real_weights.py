"""How often drafts are right and experts are in their cache, and what a Q8_0 cache costs in perplexity.

Random weights cannot show these, and they do not depend on the GPU. It downloads SmolLM2 and Granite.
"""

from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cera_wgpu as cw

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
CODE = """def mean_price(orders):
    total = 0
    for order in orders:
        total += order["price"] * order["quantity"]
    return total / sum(order["quantity"] for order in orders)"""
COPYING = f"Rename the function to average_price, and reply with the whole code:\n\n```python\n{CODE}\n```"


def _tokens_a_step(model: cw.llm.Model, question: str) -> dict[str, Any]:
    (reply,) = model.complete([[{"role": "user", "content": question}]], 64)
    return {"tokens": len(reply.ids), "value": round(len(reply.ids) / model.engine.steps, 2)}


def cache_counts(model: cw.llm.Model) -> NDArray[np.int64]:
    """How many experts the model's steps have used, and how many of those were in the cache."""
    experts = (getattr(layer.mlp, "experts", None) for layer in model.engine.runner.network.layers)
    return np.sum([(0, 0), *(each.cache.counts() for each in experts if each and each.cache)], axis=0)


def hit_rates() -> Iterator[dict[str, Any]]:
    """Of the experts that decoding uses after a prompt, the share that the device has already."""
    whole = cw.llm.plan(EXPERTS, "q4_0", 256).device_bytes[0]
    experts = cw.llm.plan(EXPERTS, "q4_0", 256, memory=whole - 1).host_bytes
    for label, share in ("a quarter", 0.25), ("half", 0.5):
        with cw.llm.load(EXPERTS, "q4_0", 256, memory=whole - int(experts * (1 - share))) as model:
            counts, tokens = np.zeros(2), 0
            for question in "Why is the sky blue?", "Write a Python function that sorts words by length.":
                ids = model.chat_ids([{"role": "user", "content": question}])
                model.generate(ids, 1)
                counts -= cache_counts(model)
                tokens += len(model.generate(ids, 48, temperature=1, seed=0))
                counts += cache_counts(model)
        case = f"Hit rate: Granite with {label} of its experts cached"
        yield {"case": case, "tokens": tokens, "value": round(counts[1] / counts[0], 2)}


def rows() -> Iterator[dict[str, Any]]:
    small = cw.llm.load(SMALL, "q8_0", 512)
    for label, draft, question in (
        ('Tokens a step: 360M with "ngram", renaming a function', "ngram", COPYING),
        ("Tokens a step: 360M with 135M as its draft, explaining", small, "Why is the sky blue?"),
    ):
        yield {"case": label} | _tokens_a_step(cw.llm.load(LARGE, "q8_0", 512, draft=draft), question)
    text = small.detokenize(small.tokenize(" ".join(topics["execmodel"].split()))[:512])  # Python's manual
    for cache, model in ("f16", small), ("q8_0", cw.llm.load(SMALL, "q8_0", 512, cache="q8_0")):
        yield {
            "case": f"Perplexity: 135M, {cache} cache",
            "tokens": 512,
            "value": round(model.perplexity(text), 3),
        }
    yield from hit_rates()
