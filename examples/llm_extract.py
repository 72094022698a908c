"""Takes JSON out of a batch of documents. A schema holds each reply to its shape, and all run together.

python examples/llm_extract.py
"""

import json

import cera_wgpu as cw

DOCUMENTS = [
    "Maria Lopez, 34, has opened a bakery in Lisbon.",
    "The winner was Tom Becker from Hamburg, who is 52 years old.",
    "At 19, Aiko Tanaka is the youngest pilot in Osaka.",
]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 40},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
# Every prompt starts with this, so it is computed once.
EXAMPLE = [
    {"role": "system", "content": "Give the person's name, age and city as JSON."},
    {"role": "user", "content": "Ann Smith teaches in Leeds. She is 41."},
    {"role": "assistant", "content": '{"name": "Ann Smith", "age": 41, "city": "Leeds"}'},
]

model = cw.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
prompts = [[*EXAMPLE, {"role": "user", "content": document}] for document in DOCUMENTS]
for reply in model.complete(prompts, max_tokens=64, schema=PERSON):
    print(json.loads(reply.text) if reply.finish == "stop" else f"cut short: {reply.text}")
