"""Scores reviews on Ray actors. Each has a device and a model of its own, and computes a batch at once.

    pip install ray
    python examples/ray_scoring.py [--model SOURCE] [--actors N] [--batch N] [TEXT ...]

Ray starts on this machine, unless RAY_ADDRESS names a cluster. There, every node needs cera-wgpu.
"""

import argparse
import math

import ray
from ray.util import ActorPool

import cera_wgpu as cw

TEXTS = [
    "A wonderful book. I loved every page.",
    "The kettle broke after two days. Terrible.",
    "Friendly staff and delicious food.",
    "Boring, slow and far too long.",
]
PROMPT = """Review: The best film of the year.
Sentiment: positive

Review: A waste of money.
Sentiment: negative

Review: {}
Sentiment:"""


@ray.remote(num_cpus=1)
class Scorer:
    def __init__(self, source, quantize, number):
        # Ray assigns GPUs through CUDA_VISIBLE_DEVICES, which Vulkan ignores. So the actors of a machine take
        # turns among the adapters that are like its best one.
        adapters = cw.adapters()
        best = (adapters[0].kind, adapters[0].backend)
        alike = [i for i, adapter in enumerate(adapters) if (adapter.kind, adapter.backend) == best]
        device = cw.Device(alike[number % len(alike)], route="fastest")
        self.model = cw.llm.load(source, quantize, device=device)

    def scores(self, texts):
        """For each text, its label and the probability that the model gives that label."""
        prompts = [PROMPT.format(text) for text in texts]
        replies = self.model.complete(prompts, regex=" (positive|negative)", logprobs=0)
        return [(reply.text.strip(), math.exp(sum(reply.logprobs))) for reply in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="*", default=TEXTS, metavar="TEXT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="SOURCE")
    parser.add_argument("--quantize", metavar="DTYPE")
    parser.add_argument("--actors", type=int, default=2, metavar="N")
    parser.add_argument("--batch", type=int, default=64, metavar="N")
    args = parser.parse_args()

    ray.init()
    # An actor that finds no free CPU would wait for ever.
    count = min(args.actors, int(ray.available_resources()["CPU"]))
    pool = ActorPool([Scorer.remote(args.model, args.quantize, number) for number in range(count)])
    size = min(args.batch, math.ceil(len(args.texts) / count))
    batches = [args.texts[start : start + size] for start in range(0, len(args.texts), size)]
    for batch, scores in zip(batches, pool.map(lambda actor, batch: actor.scores.remote(batch), batches)):
        for text, (label, probability) in zip(batch, scores):
            print(f"{label} {probability:.2f}  {text}")


if __name__ == "__main__":
    main()
