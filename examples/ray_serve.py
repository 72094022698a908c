"""Serves a model from several replicas on Ray Serve, and asks it a question.

    pip install 'ray[serve]'
    python examples/ray_serve.py [--model SOURCE] [--replicas N] [--port N] [--stay]

Ray starts on this machine, unless RAY_ADDRESS names a cluster. There, every node needs cera-wgpu[server].
Each replica has its own caches and stored responses, so `previous_response_id` finds only that replica's.
"""

import argparse
import json
import threading
from urllib.request import Request, urlopen

from ray import serve

import cera_wgpu as cw
from cera_wgpu.server import create_app

MOST_REQUESTS = 128  # that a model computes together. Ray's default would let in only 5.


def application(source, quantize):
    def build():  # in each replica
        return create_app({source: cw.llm.load(source, quantize)})

    @serve.deployment(max_ongoing_requests=MOST_REQUESTS, ray_actor_options={"num_cpus": 0})
    @serve.ingress(build)
    class Replica:
        pass

    return Replica


def ask(url, question):
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0}
    with urlopen(Request(f"{url}/v1/chat/completions", json.dumps(body).encode())) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="SOURCE")
    parser.add_argument("--quantize", metavar="DTYPE")
    parser.add_argument("--replicas", type=int, default=2, metavar="N")
    parser.add_argument("--port", type=int, default=8000, metavar="N")
    parser.add_argument("--stay", action="store_true", help="go on serving until Ctrl-C")
    args = parser.parse_args()

    serve.start(http_options={"host": "127.0.0.1", "port": args.port})
    serve.run(application(args.model, args.quantize).options(num_replicas=args.replicas).bind())
    url = f"http://127.0.0.1:{args.port}"
    print(url, "says:", ask(url, "What is the capital of France?"))
    if args.stay:
        threading.Event().wait()


if __name__ == "__main__":
    main()
