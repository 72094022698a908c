"""A tokenizer with every family's markers, and replies and grammars over it. No model runs."""

import json
from functools import cache

import numpy as np
from tiny import TOKENS, VOCABULARY_KEYS

from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.grammar import Grammars
from cera_wgpu.llm.text.output import ToolCall
from cera_wgpu.llm.text.reader import ReplyReader
from cera_wgpu.llm.text.tokenizers.from_gguf import gguf_tokenizer
from cera_wgpu.llm.text.turn import chat_turn

HI = [{"role": "user", "content": "hi"}]
CONTROL = """<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|> <|tool_call>
<tool_call|> <|"|> <|channel> <channel|> <|tool_call|> <|tool_call_start|> <|tool_call_end|> [TOOL_CALLS]
[CALL_ID] [ARGS] [THINK] [/THINK] <|python_tag|> <|eom|> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜>
<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>""".split()  # noqa: SIM905
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "hot": {"type": "boolean"},
        "place": {"$ref": "#/$defs/place"},
        "unit": {"enum": ["1", "2"]},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get-weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
CITY = 'Zü "a", b:(c=True)}\n'
CALL = ToolCall("get-weather", {"city": CITY, "days": [1, 2], "hot": True, "place": {"x": -1}, "unit": "1"})
ARGUMENTS, WHOLE = (json.dumps(value, ensure_ascii=False) for value in (CALL.arguments, CALL._asdict()))
QUOTED = json.dumps(CITY, ensure_ascii=False)
XML = {"city": CITY, "days": "[1, 2]", "hot": "True", "place": '{"x": -1}', "unit": "1"}


def bare(arguments):
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in arguments.items()
    }


def glm(name, arguments, gap=""):
    listed = (
        f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in bare(arguments).items()
    )
    return f"<tool_call>{name}{gap}{''.join(listed)}</tool_call>"


def muse(name, arguments):
    listed = "".join(f'<atem:parameter name="{k}">{v}</atem:parameter>\n' for k, v in bare(arguments).items())
    call = f'<atem:invoke name="{name}">\n{listed}</atem:invoke>'
    return f" to={name}<|message|><atem:function_calls>\n{call}\n</atem:function_calls>"


def deepseek(*calls):
    listed = "".join(
        f"<｜tool▁call▁begin｜>{first}<｜tool▁sep｜>{second}<｜tool▁call▁end｜>" for first, second in calls
    )
    return f"<｜tool▁calls▁begin｜>{listed}<｜tool▁calls▁end｜>"


# For each form, what its chat template holds, and CALL as its models write it.
FORMS = {
    "gpt-oss": (
        "<|channel|>",
        f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{ARGUMENTS}",
    ),
    "Muse Glimmer": ("<atem:function_calls><|eom|>", muse(*CALL)),
    "Gemma 4": (
        "<|tool_call>call:",
        f'<|tool_call>call:get-weather{{city:<|"|>{CITY}<|"|>,days:[1,2],hot:true,place:{{x:-1}},'
        'unit:<|"|>1<|"|>}<tool_call|>',
    ),
    "Qwen3.5": (
        "<tool_call><parameter=",
        "<tool_call>\n<function=get-weather>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML.items())
        + "</function>\n</tool_call>",
    ),
    "GLM": ("<tool_call><arg_key><arg_value>", glm(*CALL, gap="\n")),
    "DeepSeek-V3": (
        "<｜tool▁calls▁begin｜>```json tools",
        deepseek(("function", f"get-weather\n```json\n{ARGUMENTS}\n```")),
    ),
    "DeepSeek-V3.1": ("<｜tool▁calls▁begin｜> tools", deepseek((CALL.name, ARGUMENTS))),
    "Nemotron Nano 2": ("<TOOLCALL>", f"<TOOLCALL>[{WHOLE}]</TOOLCALL>"),
    "JSON in tags": ('<tool_call>{"arguments":', f"<tool_call>\n{WHOLE}\n</tool_call>"),
    "Granite 3": ("<|tool_call|>", f"<|tool_call|>[{WHOLE}]"),
    "LFM2": (
        "List of tools: ",
        f'<|tool_call_start|>[get-weather(city={QUOTED}, days=[1, 2], hot=True, place={{"x": -1}}, unit="1")]'
        "<|tool_call_end|>",
    ),
    "Mistral": ("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]get-weather[CALL_ID]abc123XYZ[ARGS]{ARGUMENTS}"),
    "Mistral Nemo": ("[TOOL_CALLS]tojson", f"[TOOL_CALLS][{WHOLE}]"),
    "Llama 3": ('"parameters": dictionary', WHOLE.replace("arguments", "parameters")),
}
SIZE = len(TOKENS) + len(CONTROL) + 40  # padded


@cache
def speaker(signs="", ending=""):
    keys = VOCABULARY_KEYS | {
        "tokenizer.ggml.tokens": TOKENS + CONTROL,
        "tokenizer.ggml.token_type": VOCABULARY_KEYS["tokenizer.ggml.token_type"] + [3] * len(CONTROL),
        "tokenizer.chat_template": f"{{# {signs} #}}{{{{ messages[0].content }}}}{ending}",
    }
    return gguf_tokenizer(Settings(keys, "test"))


@cache
def grammars():
    return Grammars(speaker(), SIZE, speaker().ends)


def deltas(turn, reply, stops=(), cut=False):
    """What each token adds to a reply, and then what its end adds."""
    reader, found = ReplyReader(speaker(), turn, stops), []
    for id in speaker().encode(reply) if isinstance(reply, str) else reply:
        reader.feed(id)
        found.append(reader.read())
    reader.end(cut)
    return [*found, reader.read()]


def parsed(turn, reply, **options):
    found = deltas(turn, reply, **options)
    calls = [call for delta in found for call in delta.calls]
    return "".join(d.text for d in found), "".join(d.reasoning for d in found), calls


def turn_of(signs, tools=None, choice="auto", ending=""):
    return chat_turn(speaker(signs, ending), HI, tools, choice)[1]


def tool(name="f", strict=None, definitions=None, **listed):
    schema = {"type": "object", "properties": listed, "required": [*listed], "$defs": definitions or {}}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def compiled(turn, **constraint):
    return grammars().compile(turn.grammar(speaker(), **constraint), "schema")


def allowed(grammar):
    mask = grammar.mask()
    assert (mask.dtype, mask.shape) == (np.uint32, (-(-SIZE // 32),))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def matches(grammar, reply):
    for id in [*speaker().encode(reply), speaker().eos]:
        if id not in allowed(grammar):
            return False
        grammar.accept(id)
    return True


def wander(grammar, seed):
    """A random reply that the grammar allows. It prefers what ends a value, and so it ends."""
    rng, ids = np.random.default_rng(seed), []
    closers = {*b'"]}),\n', *speaker().control}
    while True:
        choices = allowed(grammar)
        weights = np.array([40.0 if id in closers else 1.0 for id in choices])
        if (id := int(rng.choice(choices, p=weights / weights.sum()))) in speaker().ends:
            return ids
        grammar.accept(id)
        ids.append(id)
