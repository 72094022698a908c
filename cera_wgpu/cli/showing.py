"""One reply in the terminal: its text on stdout, and all else on stderr."""

import json
import sys
from contextlib import closing
from time import perf_counter

from tqdm import tqdm

from cera_wgpu.llm.generation.sequence import Sequence, Token
from cera_wgpu.llm.model import Model
from cera_wgpu.llm.options import Checked
from cera_wgpu.llm.prompts import Prompt
from cera_wgpu.llm.reply import Update


def show(model: Model, prompt: Prompt, options: Checked, updates: list[Update]) -> None:
    """Prints a reply as it comes, and then its speed. `updates` keeps what was shown before a Ctrl-C."""
    generation = model.prompter.generation(prompt, options)
    sequence, started, times, thinking = generation.sequence, perf_counter(), [], False
    try:
        with closing(generation.updates(model.engine, lambda: _show_progress(model, sequence))) as stream:
            for update in stream:
                times += [perf_counter()] * len(update.tokens)
                updates.append(update)
                if update.reasoning or (thinking and update.text):
                    thinking = not update.text
                    print(update.reasoning, end="" if thinking else "\n\n", file=sys.stderr, flush=True)
                print(update.text, end="", flush=True)
    finally:
        if any(update.text for update in updates) or not any(update.calls for update in updates):
            print(flush=True)
    for call in (call for update in updates for call in update.calls):
        print(json.dumps(call._asdict(), ensure_ascii=False))
    if options.sampling.logprobs is not None:
        say("\n".join(_scores(model, token) for token in sequence.tokens))
    if times:
        say(_report(sequence, started, times, model.context))


def _show_progress(model: Model, sequence: Sequence) -> None:
    """Runs the prompt's steps, with a bar on a terminal if they take long."""
    length = sequence.prompt_length
    with tqdm(desc="prompt", total=length, unit="token", leave=False, disable=None, delay=0.5) as bar:
        while not (bar.disable or sequence.finish or sequence.computed >= length):
            model.engine.step()
            if sequence.computed < length:
                model.device.synchronize()
                bar.update(sequence.computed - bar.n)


def _scores(model: Model, token: Token) -> str:
    scores = [(token.id, token.logprob), *(token.alternatives or {}).items()]
    first, *others = (f"{model.detokenize([id])!r} {logprob:.3f}" for id, logprob in scores)
    return f"{first:32}{'  '.join(others)}".rstrip()


def _report(sequence: Sequence, started: float, times: list[float], context: int) -> str:
    """The first new token comes out of the prompt's pass, so it counts toward the prompt's time."""
    first, last, count, prompt = times[0], times[-1], len(times), sequence.prompt_length
    prompt_rate = (prompt - sequence.reused) / (first - started)
    cached = f" ({sequence.reused} cached)" if sequence.reused else ""
    report = f"prompt: {prompt} tokens{cached}, {prompt_rate:.1f} tokens/s; reply: {count} tokens"
    if last > first:
        report += f", {(count - 1) / (last - first):.1f} tokens/s"
    if sequence.finish == "length":
        report += f"; stopped by {'--context' if prompt + count > context else '--max-tokens'}"
    return report


def say(text: str) -> None:
    print(text, file=sys.stderr)
