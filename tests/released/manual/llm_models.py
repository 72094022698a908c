import cera_wgpu as cw

model = cw.llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
print(model.generate("The capital of France is", max_tokens=8))
for piece in model.chat([{"role": "user", "content": "Name three colours."}], max_tokens=24):
    print(piece, end="", flush=True)
