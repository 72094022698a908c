"""Search in two stages: vectors find candidates in any language, and a reranker reads each with the question.

python examples/llm_search.py [QUESTION ...] [--reranker BAAI/bge-reranker-v2-m3]

The default reranker is small and was trained on English. The one above knows a hundred languages.
"""

import argparse

import cera_wgpu as cw

SENTENCES = [
    "A punctured bicycle tube can be mended with a rubber patch.",
    "Bicycle tyres should be pumped up once a month.",
    "Les baleines remontent à la surface pour respirer.",
    "Los peces respiran bajo el agua con sus branquias.",
    "Berlin hat etwa 3,7 Millionen Einwohner.",
    "Berlin ist für seine Museen bekannt.",
    "Центральный банк повысил ставку в третий раз за год.",
    "把面团揉好，发酵一小时后再烤。",
]
QUESTIONS = [
    "How do I mend a puncture?",
    "Comment respirent les baleines ?",
    "Wie viele Einwohner hat Berlin?",
]

parser = argparse.ArgumentParser()
parser.add_argument("questions", nargs="*", default=QUESTIONS)
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
args = parser.parse_args()

encoder = cw.llm.load("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", quantize="q8_0")
reranker = cw.llm.load(args.reranker)


def directions(texts: list[str]) -> cw.Tensor:
    """Vectors of length 1, whose dot products are cosines. This model's files do not ask for that."""
    vectors = cw.array(encoder.embed(texts))
    return vectors / cw.sqrt(cw.sum(vectors * vectors, axis=1, keepdims=True))


index = cw.quantize(directions(SENTENCES), "q8_0")  # stays on the GPU, in a quarter of the memory
cosines, places = cw.nn.topk(cw.linear(directions(args.questions), index), 3)
for question, near, found in zip(args.questions, cosines.tolist(), places.tolist()):
    candidates = [SENTENCES[place] for place in found]
    print(question)
    for score, cosine, text in sorted(
        zip(reranker.rerank(question, candidates), near, candidates), reverse=True
    ):
        print(f"  score {score:6.2f}  cosine {cosine:.2f}  {text}")
