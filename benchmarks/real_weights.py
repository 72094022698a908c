"""How often drafts are right, and what a Q8_0 cache costs in perplexity. It downloads SmolLM2.

Random weights cannot show these, and they do not depend on the GPU.
"""

from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import cera_wgpu as cw

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
CODE = """def mean_price(orders):
    total = 0
    for order in orders:
        total += order["price"] * order["quantity"]
    return total / sum(order["quantity"] for order in orders)"""
COPYING = f"Rename the function to average_price, and reply with the whole code:\n\n```python\n{CODE}\n```"


def _tokens_a_step(model: cw.llm.Model, question: str) -> dict[str, Any]:
    (reply,) = model.complete([[{"role": "user", "content": question}]], 64)
    return {"tokens": len(reply.ids), "value": round(len(reply.ids) / model.engine.steps, 2)}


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
