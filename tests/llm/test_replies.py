"""Reasoning, tool calls and grammars, for each family's form. No model runs."""

import json
import re
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import TOKENS, VOCABULARY_KEYS

import cera_wgpu as cw
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.text.calls import ToolCall
from cera_wgpu.llm.text.forms import CALL_FORMS
from cera_wgpu.llm.text.grammar import Grammars
from cera_wgpu.llm.text.streaming import Detokenizer, Marks
from cera_wgpu.llm.text.tokenizers.from_gguf import gguf_tokenizer
from cera_wgpu.llm.text.turn import Turn, chat_turn

HI = [{"role": "user", "content": "hi"}]
CONTROL = """<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|> <|tool_call>
<tool_call|> <|"|> <|channel> <channel|> <|tool_call|> <|tool_call_start|> <|tool_call_end|> [TOOL_CALLS]
[CALL_ID] [ARGS] [THINK] [/THINK] <|python_tag|>""".split()  # noqa: SIM905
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
# For each form, what its chat template holds, and CALL as its models write it.
FORMS = {
    "gpt-oss": (
        "<|channel|>",
        f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{ARGUMENTS}",
    ),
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


def parsed(turn, reply):
    marks = Marks(speaker(), turn.markers())
    detokenizer, parser = Detokenizer(speaker(), marks, (), False), turn.parser(marks)
    ids = speaker().encode(reply) if isinstance(reply, str) else reply
    deltas = [*(parser.feed(detokenizer.feed(id)) for id in ids), parser.feed("", last=True)]
    calls = [call for delta in deltas for call in delta.calls]
    return "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas), calls


def turn_of(signs, tools=None, choice="auto", ending=""):
    return chat_turn(speaker(signs, ending), HI, tools, choice)[1]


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


def test_every_form_has_a_case():
    assert list(FORMS) == [form.name for form in CALL_FORMS]


@pytest.mark.parametrize("name", FORMS)
def test_a_call_is_read_and_its_grammar_allows_it(name):
    signs, written = FORMS[name]
    turn = turn_of(signs, TOOLS, "required")
    assert turn.form.name == name
    assert parsed(turn, written) == ("", "", [CALL])
    assert matches(compiled(turn), written)
    for wrong in "hello", "", written.replace("city", "town"), written.replace("-1", "x"):
        assert not matches(compiled(turn), wrong)
    named = turn_of(signs, TOOLS, {"type": "function", "function": {"name": "now"}})
    assert not matches(compiled(named), written)
    for seed in range(3):
        text, _, calls = parsed(named, wander(compiled(named), seed))
        assert (text, calls[0]) == ("", ToolCall("now", {}))


@pytest.mark.parametrize("name", [form.name for form in CALL_FORMS if form.opening])
def test_text_before_calls_and_a_call_that_is_broken(name):
    signs, written = FORMS[name]
    turn = turn_of(signs, TOOLS)
    assert turn.grammar(speaker()) is None
    assert parsed(turn, f"So [a] <b>\n\n{written}\n{written}") == ("So [a] <b>", "", [CALL, CALL])
    for cut in written[: written.index("Z")], turn.form.opening:
        assert parsed(turn, f"a{cut}") == (f"a{cut}", "", [])


def test_text_that_spells_a_control_token_is_no_marker():
    signs, written = FORMS["Granite 3"]
    assert parsed(turn_of(signs, TOOLS), speaker().encode_parts([written])) == (written, "", [])


def test_granite_3_also_writes_its_opening_as_text():
    signs, written = FORMS["Granite 3"]
    assert parsed(turn_of(signs, TOOLS), "a" + written.replace("|", "")) == ("a", "", [CALL])


def test_llamas_json_is_a_call_only_if_it_names_a_tool():
    signs, written = FORMS["Llama 3"]
    assert parsed(turn_of(signs, TOOLS), f"<|python_tag|>{written}") == ("", "", [CALL])
    for answer in '{"name": "Ann", "parameters": {}}', '{"name": "now"}', f"Like {written}":
        assert parsed(turn_of(signs, TOOLS), answer) == (answer, "", [])


def test_pythons_spellings():
    reply = "<|tool_call_start|>[now(), get-weather(city='it\\'s', from={'a': None})]<|tool_call_end|>ok"
    calls = [ToolCall("now", {}), ToolCall("get-weather", {"city": "it's", "from": {"a": None}})]
    assert parsed(turn_of(FORMS["LFM2"][0], TOOLS), reply) == ("ok", "", calls)


@pytest.mark.parametrize("name", FORMS)
def test_odd_names_of_parameters_and_the_length_of_an_array(name):
    pair = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    schema = {"properties": {"$top n": pair}, "required": ["$top n"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    turn = turn_of(FORMS[name][0], tools, "required")
    for seed in range(3):
        text, _, calls = parsed(turn, wander(compiled(turn), seed))
        assert (text, len(calls[0].arguments["$top n"])) == ("", 2)


@pytest.mark.parametrize("name", FORMS)
def test_references_as_schema_libraries_write_them(name):
    listed = {"a": {"type": "integer", "enum": [7]}, "b": {"$ref": "#/definitions/f/properties/a"}}
    inner = {"properties": listed, "required": ["a", "b"], "additionalProperties": False}
    schema = {"$ref": "#/definitions/f", "definitions": {"f": inner}}
    turn = turn_of(
        FORMS[name][0], [{"type": "function", "function": {"name": "f", "parameters": schema}}], "required"
    )
    assert parsed(turn, wander(compiled(turn), 0))[2][0] == ToolCall("f", {"a": 7, "b": 7})


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Qwen3.5", "<tool_call>\n<function=f>\n<parameter=a>\n@\n</parameter>\n</function>\n</tool_call>"),
        ("Gemma 4", "<|tool_call>call:f{a:@}<tool_call|>"),
        ("LFM2", "<|tool_call_start|>[f(a=@)]<|tool_call_end|>"),
    ],
)
def test_an_optional_choice_is_enforced_and_can_be_none(name, call):
    schema = {"properties": {"a": {"anyOf": [{"type": "string", "const": "x"}, {"type": "null"}]}}}
    turn = turn_of(
        FORMS[name][0], [{"type": "function", "function": {"name": "f", "parameters": schema}}], "required"
    )
    quote = {"Gemma 4": '<|"|>', "LFM2": '"'}.get(name, "")
    for written, value in (f"{quote}x{quote}", "x"), ("None", None), ("null", None):
        assert matches(compiled(turn), call.replace("@", written))
        assert parsed(turn, call.replace("@", written)) == ("", "", [ToolCall("f", {"a": value})])
    assert not matches(compiled(turn), call.replace("@", f"{quote}y{quote}"))


@pytest.mark.parametrize("signs", ["", "<tool_call><arg_key>", "<seed:tool_call><parameter="])
def test_an_unknown_form_is_refused(signs):
    with pytest.raises(cw.FormatError, match=r"no known form of tool call.*Qwen3.5.*Llama 3"):
        turn_of(signs, TOOLS)
    assert turn_of(signs, TOOLS, "none").form is None


@pytest.mark.parametrize(
    ("signs", "ending", "opening", "closing"),
    [
        ("</think>", "", "<think>\n", "\n</think>\n\n"),
        ("</think>", "<think>\n", "", "\n</think>\n\n"),
        ("[/THINK]", "", "[THINK]", "[/THINK]"),
        ("<channel|>", "", "<|channel>thought\n", "<channel|>"),
        (
            "<|channel|>",
            "",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning_is_separate_and_free_of_the_grammar(signs, ending, opening, closing):
    turn, reply = turn_of(signs, ending=ending), f"{opening}a <\n\nb{closing}12"
    assert parsed(turn, reply) == ("12", "a <\n\nb", [])
    assert parsed(turn, f"{opening}cut") == ("", "cut", [])
    assert matches(compiled(turn, regex="[0-9]+"), reply)
    assert not matches(compiled(turn, regex="[0-9]+"), f"{reply}x")


def test_reasoning_starts_a_reply_or_there_is_none():
    assert parsed(turn_of("</think>"), "a<think>b</think>") == ("a<think>b</think>", "", [])
    closed = turn_of("</think>", ending="<think>\n\n</think>\n\n")
    assert not matches(compiled(closed, regex="1"), "<think>a</think>1")


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["<", "<think", "<tool_call>", "</tool_call>", "\n", "a", "{", "é", " "])))
def test_what_is_no_call_and_no_reasoning_is_kept(pieces):
    reply = "".join(pieces)
    text, reasoning, calls = parsed(turn_of(FORMS["JSON in tags"][0] + "</think>", TOOLS), reply)
    assert (text.replace("\n", ""), reasoning, calls) == (reply.replace("\n", ""), "", [])


@pytest.mark.parametrize("seed", range(5))
def test_any_way_through_a_grammar_fits_it(seed):
    value = json.loads(speaker().decode(wander(compiled(Turn(), schema=PARAMETERS), seed)))
    assert (type(value["city"]), value["unit"] in ("1", "2")) == (str, True)
    assert value.keys() <= PARAMETERS["properties"].keys()
    pattern = "(a/b|\\/\n|é\\\\/){2}<\\|im_end\\|>\\.[0-9]"
    ids = wander(compiled(Turn(), regex=pattern), seed)
    assert re.fullmatch(pattern, speaker().decode(ids))
    assert not speaker().control & set(ids)


def test_white_space_in_json_is_bounded():
    assert matches(compiled(Turn(), schema=PLACE), '{\n    "x": 1\n}')
    for blanks in " " * 50, "\n" * 50:
        assert not matches(compiled(Turn(), schema=PLACE), f'{{{blanks}"x": 1}}')


def test_a_complete_grammar_allows_only_end_tokens():
    grammar = compiled(Turn(), regex="hello")
    other = grammar.copy()
    assert matches(grammar, "hello")
    assert set(allowed(grammar)) == speaker().ends
    assert not set(allowed(other)) & speaker().ends


def test_a_schema_leaves_the_choice_of_calling_a_tool():
    signs, written = FORMS["JSON in tags"]
    for reply, fits in (written, True), ('{"x": 1}', True), ('{"x":1}', True), ("hello", False):
        assert matches(compiled(turn_of(signs, TOOLS), schema=PLACE), reply) == fits


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"type": "text"}}, "text"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": {"const": {1}}}, "JSON's types"),
        ({"schema": "{}"}, "dict"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "a)|(b"}, "unopened"),
        ({"regex": "a\\"}, "escape"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": 1}, "string"),
        ({"regex": "a", "schema": {}}, "not both"),
    ],
)
def test_what_cannot_be_enforced_is_refused(constraint, named):
    with pytest.raises(cw.FormatError, match=named):
        compiled(Turn(), **constraint)


@pytest.mark.parametrize(
    ("tools", "choice", "named"),
    [
        (TOOLS[0], "auto", "list"),
        ([{"name": "f"}], "auto", "each of the tools"),
        (TOOLS * 2, "auto", "two tools"),
        (None, "required", "no such tool"),
        (TOOLS, {"type": "function", "function": {"name": "g"}}, "no such tool"),
        (TOOLS, "any", "tool_choice is"),
    ],
)
def test_bad_tools(tools, choice, named):
    with pytest.raises(cw.FormatError, match=named):
        turn_of(FORMS["LFM2"][0], tools, choice)
