"""Reasoning, tool calls and grammars, for each family's form. No model runs."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from speaking import (
    CALL,
    FORMS,
    PARAMETERS,
    PLACE,
    TOOLS,
    allowed,
    compiled,
    deltas,
    matches,
    parsed,
    speaker,
    turn_of,
    wander,
)

import cera_wgpu as cw
from cera_wgpu.llm.text.output import ToolCall
from cera_wgpu.llm.text.tools import FORMS as CALL_FORMS
from cera_wgpu.llm.text.turn import Turn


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
    text, _, calls = parsed(turn, "a" + written[: written.index("Zü") + 2], cut=True)
    assert (calls, re.findall("^a|get-weather|city|Zü", text)) == ([], ["a", "get-weather", "city", "Zü"])
    assert not re.search(r"<|>|\[[A-Z]", text)
    assert parsed(turn, f"a{turn.form.opening}") == ("a", "", [])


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


def test_granites_tags_around_an_answer_are_left_out():
    turn = turn_of("</think> <response></response>")
    assert parsed(turn, "<think>a</think><response>b</response>") == ("b", "a", [])


def test_reasoning_starts_a_reply_or_there_is_none():
    assert parsed(turn_of("</think>"), "a<think>b</think>") == ("a<think>b</think>", "", [])
    closed = turn_of("</think>", ending="<think>\n\n</think>\n\n")
    assert not matches(compiled(closed, regex="1"), "<think>a</think>1")


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["<", "<think", "<tool_call> a", "</tool_call>", "\n", "a", "{", "é", " "])))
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


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "json_schema", "json_schema": {"name": "a", "schema": PLACE}},
        {"type": "json_schema", "name": "a", "schema": PLACE},
        {"name": "a", "strict": True, "schema": PLACE},
        {"properties": PLACE["properties"], "required": ["x"]},
    ],
)
def test_a_schema_as_clients_wrap_it(schema):
    for reply, fits in ('{"x": 1}', True), ('{"x": "1"}', False), ("1", False):
        assert matches(compiled(Turn(), schema=schema), reply) == fits


@pytest.mark.parametrize(
    ("signs", "opening", "closing"),
    [
        ("</think>", "<think>\n", "\n</think>\n"),
        ("<channel|>", "<|channel>thought\n", "<channel|>"),
        (
            "<|channel|>",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(signs, opening, closing):
    turn, reply = turn_of(signs), f"{opening}They wrote User: hi.{closing}Hello!\nUser: bye"
    assert parsed(turn, reply, stops=("User:",)) == ("Hello!\n", "They wrote User: hi.", [])
    assert parsed(turn, reply, stops=(closing,)) == ("", "They wrote User: hi.", [])


@pytest.mark.parametrize("ending", ["", "<think>\n"])
def test_nor_reasoning_that_is_shown(ending):
    turn, reply = (
        replace(turn_of("</think>", ending=ending), shows_reasoning=True),
        "<think>\na.\n</think>\n\nb",
    )
    assert parsed(turn, f"{reply.removeprefix(ending)}.c", stops=(".", "\n")) == (reply, "", [])


def test_the_tokens_of_the_answer_are_known():
    signs, written = FORMS["JSON in tags"]
    ids = speaker().encode(f"<think>a</think>\nSo é<|im_start|>.\n{written}!END?")
    found = deltas(turn_of(f"{signs}</think>", TOOLS), ids, stops=("END",))
    assert speaker().decode(ids[i] for delta in found for i in delta.text_tokens) == "So é.\n!"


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
        ({"schema": {"city": "string"}}, "any JSON"),
        ({"schema": {"type": "json_schema", "json_schema": {"name": "a"}}}, "any JSON"),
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
