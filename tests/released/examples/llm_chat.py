"""A conversation of two turns. The second runs only its new tokens, because the first is in the KV cache.

python examples/llm_chat.py
"""

import cera_wgpu as cw

model = cw.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
messages = []
for question in "What is the capital of France?", "Which river flows through it?":
    print(f"> {question}")
    messages.append({"role": "user", "content": question})
    reply = ""
    for piece in model.chat(messages, max_tokens=32):
        print(piece, end="", flush=True)
        reply += piece
    print()
    messages.append({"role": "assistant", "content": reply})
