"""Semantic search: the sentence nearest in meaning to a question, though they share few words.

python examples/llm_search.py [QUESTION]
"""

import sys

import cera_wgpu as cw

SENTENCES = [
    "Knead the dough, then let it rise for an hour before baking.",
    "Interest rates rose for the third time this year.",
    "A punctured bicycle tube can be mended with a rubber patch.",
    "Whales surface to breathe through a blowhole.",
    "The striker scored twice in the second half.",
]
questions = sys.argv[1:] or ["How do I fix a flat tyre?", "Do sea mammals need air?", "Making bread at home"]

model = cw.llm.load("sentence-transformers/all-MiniLM-L6-v2")
index = cw.quantize(model.embed(SENTENCES), "q8_0")  # stays on the GPU, in a quarter of the memory

# The vectors have length 1, so their dot products are cosines.
scores, places = cw.nn.topk(cw.linear(model.embed(questions), index), 1)
for question, (score,), (place,) in zip(questions, scores.tolist(), places.tolist()):
    print(f"{question}\n  {score:.2f}  {SENTENCES[place]}")
