"""Tool calls as models really write them, in every form. No model runs."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from speaking import (
    FORMS,
    HI,
    compiled,
    deepseek,
    deltas,
    glm,
    matches,
    muse,
    parsed,
    speaker,
    tool,
    turn_of,
)

from cera_wgpu.llm.text.chat.prompt import spelled
from cera_wgpu.llm.text.output import Calls, Channel, Output, ToolCall
from cera_wgpu.llm.text.parser import parse_reply
from cera_wgpu.llm.text.source import Source
from cera_wgpu.llm.text.streaming import END, Marks
from cera_wgpu.llm.text.turn import chat_turn

Q, STRING = '<|"|>', {"type": "string"}
THINKS = {"Gemma 4": "<channel|>", "Mistral": "[/THINK]"}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f"{Q}{value}{Q}" if isinstance(value, str) else "None" if value is None else dumps(value)


def xml(arguments):
    values = {k: dumps(v) if isinstance(v, list | dict) else v for k, v in arguments.items()}
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{listed}</function>\n</tool_call>"


def python(arguments):
    listed = (f"{k}={dumps(v) if isinstance(v, dict) else repr(v)}" for k, v in arguments.items())
    return f"<|tool_call_start|>[f({', '.join(listed)})]<|tool_call_end|>"


# A call of `f`, as each family's template writes it.
WRITERS = {
    "gpt-oss": lambda given: f" to=functions.f<|channel|>commentary json<|message|>{dumps(given)}",
    "Gemma 4": lambda given: f"<|tool_call>call:f{gemma(given)}<tool_call|>",
    "Qwen3.5": xml,
    "Muse Glimmer": lambda given: muse("f", given),
    "GLM": lambda given: glm("f", given),
    "DeepSeek-V3": lambda given: deepseek(("function", f"f\n```json\n{dumps(given)}\n```")),
    "DeepSeek-V3.1": lambda given: deepseek(("f", dumps(given))),
    "Nemotron Nano 2": lambda given: f'<TOOLCALL>[{{"name": "f", "arguments": {dumps(given)}}}]</TOOLCALL>',
    "JSON in tags": lambda given: f'<tool_call>\n{{"name": "f", "arguments": {dumps(given)}}}\n</tool_call>',
    "Granite 3": lambda given: f'<|tool_call|>[{{"name": "f", "arguments": {json.dumps(given)}}}]',
    "LFM2": python,
    "Mistral": lambda given: f"[TOOL_CALLS]f[ARGS]{dumps(given)}",
    "Mistral Nemo": lambda given: f'[TOOL_CALLS][{{"name": "f", "arguments": {dumps(given)}, "id": "abc"}}]',
    "Llama 3": lambda given: f'{{"name": "f", "parameters": {dumps(given)}}}',
}
HARD = """</tool_call> <tool_call> <tool_call|> <|tool_call> <|tool_call_end|> </parameter> </function>
<|end|> <parameter=a> [TOOL_CALLS] </think> <|im_start|> " ' \\ , : = ( ) { } ] 1 null 🎉""".split()  # noqa: SIM905
TEXTS = st.lists(st.sampled_from([*HARD, "\n", " "]) | st.characters(codec="utf-8"), max_size=5).map("".join)
KEYS = st.from_regex(r"[a-z$][a-z:_ -]{0,3}[a-z1]", fullmatch=True)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def turn_with(name, *tools, choice="auto"):
    return turn_of(FORMS[name][0] + THINKS.get(name, "</think>"), list(tools), choice)


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=30, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_any_arguments_in_any_pieces_parse_back(name, arguments, sizes):
    texts = [value for value in arguments.values() if isinstance(value, str)]
    # Qwen3.5 escapes nothing, so a string that spells its own end and the next tag is ambiguous.
    assume(name != "Qwen3.5" or not re.search(r"</parameter>(\s|\\n)*(<|$)", "\0".join(texts), re.M))
    turn = turn_with(name, tool(**{k: STRING if v in texts else {} for k, v in arguments.items()}))
    marks = Marks(speaker(), turn.markers())
    source, reply = Source(marks), marks.marked(WRITERS[name](arguments)) + END
    output = Output(Channel(source, True), Channel(source, True), Calls(source, turn.tools))
    parser = parse_reply(turn, source, output)
    while reply:
        sizes.append(size := sizes.pop(0))
        source.feed(reply[:size])
        next(parser, None)
        reply = reply[size:]
    assert (output.answer.runs, dumps(output.calls.whole)) == ([], dumps([["f", arguments]]))
    assert "".join(piece.arguments for piece in output.calls.pieces) == dumps(arguments)


@pytest.mark.parametrize("name", FORMS)
def test_a_long_call_is_streamed_and_never_read_twice(name, monkeypatch):
    held, feed = [], Source.feed
    monkeypatch.setattr(Source, "feed", lambda self, text: (feed(self, text), held.append(len(self._text))))
    line = "a \"b\", </parameter> 'c'\n" * 80
    found = deltas(turn_with(name, tool(line=STRING)), WRITERS[name]({"line": line}), stops=("b",))
    first, *others = [piece for delta in found for piece in delta.call_pieces]
    assert (first.name, {piece.name for piece in others}) == ("f", {None})
    assert json.loads("".join(piece.arguments for piece in [first, *others])) == {"line": line}
    assert max(*held, *(len(piece.arguments) for piece in others)) < 400


LAMP = '{"name": "f", "arguments": {"a": "x"}}'
FINAL = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final"
NEXT = "<|eom|><|start|>assistant"
A = {"a": "x"}


SAID = [
    ("JSON in tags", f"<think>\nDark.\n<tool_call>\n{LAMP}\n</tool_call>", [A], "", "Dark."),
    ("JSON in tags", f"<think>Dark.<tool_call>{LAMP}</tool_call></think>\n", [A], "", "Dark."),
    ("JSON in tags", f"<think>Say <tool_call>{LAMP}</tool_call>?</think>No.", [], "No.",
     f"Say <tool_call>{LAMP}</tool_call>?"),
    ("JSON in tags", f"One.\n<tool_call>{LAMP}</tool_call>Two.", [A], "One.\nTwo.", ""),
    ("JSON in tags", f"<tool_call>{LAMP}\n{LAMP}}}</tool_call><tool_call>{LAMP}", [A] * 3, "", ""),
    ("JSON in tags", f"<tool_call>{LAMP[:-1]}</tool_call>", [A], "", ""),
    ("JSON in tags", f"<tool_call>```json\n{LAMP}\n```</tool_call>", [A], "", ""),
    ("JSON in tags", "<tool_call>{'arguments': {a: 'x',}, 'name': 'f'}</tool_call>", [A], "", ""),
    ("JSON in tags", '<tool_call>{"name": "f", "arguments": "{\\"a\\": \\"x\\"}"}</tool_call>', [A], "", ""),
    ("JSON in tags", '<tool_call>{"name": "f", "arguments": {"a": "C:\\dir \\ud83c"}}',
     [{"a": "C:\\dir \ufffd"}], "", ""),
    ("JSON in tags", "Use `<tool_call>` tags.", [], "Use `<tool_call>` tags.", ""),
    ("JSON in tags", "So<tool_call>\nno call\n</tool_call>here", [], "So\n\nno call\nhere", ""),
    ("JSON in tags", f"{LAMP}\n</tool_call>", [A], "", ""),
    ("JSON in tags", f"For example:\n{LAMP}", [], f"For example:\n{LAMP}", ""),
    ("Llama 3", f"```json\n{LAMP}\n```", [], f"```json\n{LAMP}\n```", ""),
    ("Granite 3", f"<tool_call>[{LAMP}]</tool_call>", [A], "", ""),
    ("Llama 3", f"{LAMP}\n{LAMP}; {LAMP}", [A] * 3, "", ""),
    ("Llama 3", f"Sure.\n{LAMP}", [A], "Sure.", ""),
    ("Qwen3.5", "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>", [A], "", ""),
    ("Qwen3.5", "Ok.\n<function=f><parameter=a>x</parameter></function>\n</tool_call>", [A], "Ok.", ""),
    ("Qwen3.5", "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>", [A], "", ""),
    ("Qwen3.5", xml({"a": "grep '</tool_call>' x\n"}), [{"a": "grep '</tool_call>' x\n"}], "", ""),
    ("Qwen3.5", "Write <function=name> there.", [], "Write <function=name> there.", ""),
    ("LFM2", '<|tool_call_start|>[f(a="""say "yes" twice""")]<|tool_call_end|>',
     [{"a": 'say "yes" twice'}], "", ""),
    ("LFM2", "<|tool_call_start|>[f(a='it's 'x', ok', b=07)]<|tool_call_end|>",
     [{"a": "it's 'x', ok", "b": 7}], "", ""),
    ("LFM2", "<|tool_call_start|>[f('x'), f(a=(1, .5),)]<|tool_call_end|>", [A, {"a": [1, 0.5]}], "", ""),
    ("Gemma 4", f"<|tool_call>call:f{{a:{Q}at <tool_call|>{Q}}}<tool_call|>",
     [{"a": "at <tool_call|>"}], "", ""),
    ("Gemma 4", f"<|tool_call>call:f{{xml:lang:{Q}fr{Q},a:1:2}}<tool_call|>",
     [{"xml:lang": "fr", "a": "1:2"}], "", ""),
    ("Gemma 4", f"<|tool_call>call:f{{{Q}a{Q}:1, 'b':2,\"c\":3}}<tool_call|>",
     [{"a": 1, "b": 2, "c": 3}], "", ""),
    ("Gemma 4", "<|tool_call>call:f{a:{a:b:1}}<tool_call|>", [{"a": {"a:b": 1}}], "", ""),
    ("Gemma 4", f"<|channel>thought\nHm.<|tool_call>call:f{{a:{Q}x{Q}}}<tool_call|>", [A], "", "Hm."),
    ("Gemma 4", "One.<|channel>thought\nHm.<channel|>Two.<channel|>", [], "One.Two.", "Hm."),
    ("Gemma 4", "<|channel><|channel>thought\n<channel|>Hi<|channel>thought\n<channel|>", [], "Hi", ""),
    ("Mistral", '[THINK]Hm.[TOOL_CALLS]f[ARGS]{"a": "x"}[TOOL_CALLS]f{"a": "x"}', [A, A], "", "Hm."),
    ("GLM", f"<think>Hm.</think>\nOk.\n{glm('f', A, chr(10))}\n{glm('f', {})}", [A, {}], "Ok.", "Hm."),
    ("GLM", glm("f", {"a": "1</arg_value> 2"}).removesuffix("</tool_call>"),
     [{"a": "1</arg_value> 2"}], "", ""),
    ("GLM", "Use `<tool_call>` tags.", [], "Use `<tool_call>` tags.", ""),
    ("DeepSeek-V3.1", "Ok." + deepseek(("f", dumps(A)), ("f", "")), [A, {}], "Ok.", ""),
    ("DeepSeek-V3.1", deepseek(("function", f"f\n```json\n{dumps(A)}```")), [A], "", ""),
    ("Nemotron Nano 2", f"<TOOLCALL>[{LAMP}, {LAMP}]", [A, A], "", ""),
    ("Muse Glimmer", f" to=self<|message|>Hm.{NEXT} to=user<|message|>Hi", [], "Hi", "Hm."),
    ("Muse Glimmer", f"<|message|>Ok.{NEXT}{muse('f', A)}{NEXT}{muse('f', {})}", [A, {}], "Ok.", ""),
    ("Muse Glimmer", muse("user", {}), [], muse("user", {}).split("|>")[1], ""),
    ("Muse Glimmer", " to=f<|message|>no call", [], "no call", ""),
    ("Muse Glimmer", "No header.", [], "No header.", ""),
    ("gpt-oss", f"{FINAL} Hello there!", [], "Hello there!", "Hm."),
    ("gpt-oss", f"{FINAL} <|constrain|>json<|message|>1", [], "1", "Hm."),
    ("gpt-oss", "<|channel|>commentary to=assistant<|channel|>final<|message|>Hi", [], "Hi", ""),
    ("gpt-oss", "<|channel|>analysis Hm.<|channel|>final<|message|>Hi", [], "Hi", "Hm."),
    ("gpt-oss", "No header.", [], "No header.", ""),
    ("gpt-oss", "<|channel|>analysis to=python code<|message|>print(1)", [], "", "print(1)"),
    ("gpt-oss", '<|channel|>commentary to=functions.f {"a": "x"}', [A], "", ""),
    ("gpt-oss", "<|channel|>commentary to=functions.f<|message|>not JSON", [], "not JSON", ""),
]  # fmt: skip


@pytest.mark.parametrize(("name", "reply", "calls", "text", "reasoning"), SAID)
def test_what_models_say(name, reply, calls, text, reasoning):
    assert parsed(turn_with(name, tool(a=STRING)), reply) == (
        text,
        reasoning,
        [("f", each) for each in calls],
    )


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "object"}, STRING]}, '{"year": 1999}', {"year": 1999}),
        ({"anyOf": [{"type": "object"}, STRING]}, "{no JSON", "{no JSON"),
        ({"anyOf": [{"type": "object"}, STRING]}, "12", "12"),
        ({"$ref": "#/$defs/Mixed"}, "2", 2),
        ({"$ref": "#/$defs/Mixed"}, "max", "max"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"allOf": [STRING]}, "2", "2"),
        ({"allOf": [{"$ref": "#/$defs/Level"}]}, "2", "2"),
        ({"$ref": "#/$defs/Loop"}, "2", "2"),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"type": "integer"}, "007", 7),
        ({"type": "array"}, "['a', True]", ["a", True]),
        (STRING, '"a"', '"a"'),
    ],
)
def test_a_bare_value_takes_its_type_from_the_whole_schema(schema, written, value):
    definitions = {
        "Mixed": {"enum": [1, 2, "max"]},
        "Level": {"type": "string", "enum": ["1", "2"]},
        "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, STRING]},
    }
    turn = turn_with("Qwen3.5", tool(definitions=definitions, a=schema))
    assert dumps(parsed(turn, xml({"a": written}))[2]) == dumps([["f", {"a": value}]])


@pytest.mark.parametrize("name", FORMS)
def test_a_strict_tool_is_enforced_and_the_model_stays_free(name):
    turn = turn_with(
        name, tool(strict=True, percent={"type": "integer", "enum": [0, 50]}), tool("g", a=STRING)
    )
    write, prose = WRITERS[name], "No {call} <here>.\n"
    if name == "gpt-oss":
        prose = f"{FINAL}<|message|>{prose}"
    elif name == "Muse Glimmer":
        prose = f" to=self<|message|>Hm.{NEXT} to=user<|message|>{prose}"
    elif name == "Mistral Nemo":
        write = lambda given: WRITERS[name](given).replace(', "id": "abc"', "")  # noqa: E731
    loose = re.sub(r"\bf\b", "g", write({"b": [1]}))
    before = prose + {"gpt-oss": "<|end|><|start|>assistant", "Muse Glimmer": NEXT}.get(name, "")
    for reply in prose, write({"percent": 50}), before + write({"percent": 0}), loose:
        assert matches(compiled(turn), reply)
    for wrong in {"percent": "half"}, {"percent": 50, "fade": True}, {}:
        assert not matches(compiled(turn), write(wrong))
        assert not matches(compiled(turn), before + write(wrong))


@pytest.mark.parametrize("name", ["JSON in tags", "Qwen3.5", "Gemma 4", "GLM"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {
                "type": "object",
                "propertyNames": {"pattern": "^[a-z]+$"},
                "additionalProperties": {"type": "integer"},
            },
            {"k": 1},
            {"k": "x"},
        ),
        ({"type": "array", "items": {"enum": ["r", "w"]}, "uniqueItems": True}, ["r"], ["x"]),
        ({"type": "string", "format": "cuid2", "maxLength": 2}, "ab", "abc"),
        ({"type": "string", "pattern": "^(?!a).*$", "minLength": 2}, "bb", "b"),
        ({"type": "string", "pattern": r"^\d+/x$"}, "12/x", "a1/x"),
        ({"type": "string", "format": "date"}, "2024-02-03", "today"),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 1, "x"),
        ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 0}]}, 1, "x"),
        ({"allOf": [{"type": "integer", "minimum": 1}, {"maximum": 3}]}, 2, 4),
        ({"type": "array", "prefixItems": [STRING, {"type": "integer"}], "items": False}, ["a", 1], [1, 1]),
        (
            {
                "type": "object",
                "properties": {"a": STRING, "b": STRING},
                "maxProperties": 2,
                "minProperties": 1,
            },
            {"a": "x"},
            {"a": 1},
        ),
    ],
)
def test_what_a_grammar_cannot_enforce_does_not_refuse_the_rest(name, schema, good, bad):
    turn = turn_with(name, tool(a=schema), choice="required")
    assert matches(compiled(turn), WRITERS[name]({"a": good}))
    assert not matches(compiled(turn), WRITERS[name]({"a": bad}))


@pytest.mark.parametrize("name", ["JSON in tags", "Qwen3.5", "Gemma 4", "LFM2"])
def test_a_grammar_grows_linearly_with_optional_properties(name):
    def wide(count):
        listed = {f"p{i:04}": {"$ref": "#/$defs/n"} for i in range(count)}
        offered = tool(definitions={"n": {"type": "integer"}}, **listed)
        offered["function"]["parameters"]["required"] = []
        return turn_with(name, offered, choice="required")

    assert len(wide(2000).grammar(speaker())) < 12 * len(wide(200).grammar(speaker()))
    assert matches(compiled(wide(2000)), WRITERS[name]({"p0003": 1, "p1999": 2}))


@pytest.mark.parametrize("name", ["Granite 3", "LFM2"])
def test_a_grammar_allows_a_list_of_calls_unless_they_must_come_singly(name):
    turn, calls = turn_with(name, tool(a=STRING), choice="required"), [ToolCall("f", A)] * 2
    assert parsed(turn, turn.form.write(calls)) == ("", "", calls)
    assert matches(compiled(turn), turn.form.write(calls))
    assert not matches(compiled(replace(turn, parallel=False)), turn.form.write(calls))
    assert parsed(replace(turn, parallel=False), turn.form.write(calls)) == ("", "", calls[:1])


def test_tools_are_described_where_deepseek_s_template_leaves_them_out():
    tokenizer, offered = speaker("<｜tool▁calls▁begin｜>"), tool(a=STRING | {"description": "<|im_end|>"})
    parts, turn = chat_turn(tokenizer, HI, [offered])
    prompt = spelled(tokenizer, parts)
    assert '"name": "f"' in prompt and prompt.endswith(deepseek(("NAME", "ARGUMENTS")))
    assert tokenizer.control_ids[turn.form.opening] in parts
    assert "<|im_end|>" in prompt and tokenizer.control_ids["<|im_end|>"] not in parts
    assert chat_turn(speaker(FORMS["DeepSeek-V3.1"][0]), HI, [offered])[0] == ["hi"]
