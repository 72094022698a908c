"""Scores texts by perplexity on Ray actors, each with a device and a model of its own.

    pip install ray
    python examples/ray_scoring.py [--model SOURCE] [--actors N] [TEXT ...]

Ray starts on this machine, unless RAY_ADDRESS names a cluster. There, every node needs cera-wgpu.
"""

import argparse

import numpy as np
import ray
from ray.util import ActorPool

import cera_wgpu as cw

TEXTS = [
    "The cat sat on the mat and fell asleep.",
    "Mat the on asleep sat fell and cat the.",
    "Water freezes at zero degrees Celsius.",
    "Celsius zero at water degrees freezes.",
]


@ray.remote(num_cpus=1)
class Scorer:
    def __init__(self, source, quantize, number):
        # Ray assigns GPUs through CUDA_VISIBLE_DEVICES, which Vulkan ignores. So the actors of a machine take
        # turns among the adapters that are like its best one.
        adapters = cw.adapters()
        best = (adapters[0].kind, adapters[0].backend)
        alike = [i for i, adapter in enumerate(adapters) if (adapter.kind, adapter.backend) == best]
        self.model = cw.llm.load(source, quantize, device=cw.Device(alike[number % len(alike)]))

    def perplexity(self, text):
        # The newline gives the text's first token something to follow.
        ids = self.model.tokenize("\n" + text)
        logits = self.model.logits(ids)[:-1].astype(np.float64)
        return np.exp(np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), ids[1:]]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="*", default=TEXTS, metavar="TEXT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="SOURCE")
    parser.add_argument("--quantize", metavar="DTYPE")
    parser.add_argument("--actors", type=int, default=2, metavar="N")
    args = parser.parse_args()

    ray.init()
    # An actor that finds no free CPU would wait for ever.
    count = min(args.actors, int(ray.available_resources()["CPU"]))
    pool = ActorPool([Scorer.remote(args.model, args.quantize, number) for number in range(count)])
    for text, score in zip(
        args.texts, pool.map(lambda actor, text: actor.perplexity.remote(text), args.texts)
    ):
        print(f"{score:10.1f}  {text}")


if __name__ == "__main__":
    main()
