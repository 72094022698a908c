"""Conversations that a chat template would drop part of, or fail on."""

import re

import pytest
from chatty import loaded
from speaking import FORMS, HI, PLACE, TOOLS, grammars, matches, parsed, speaker, tool
from test_chat import rendered
from test_text import tokenizer

import cera_wgpu as cw
from cera_wgpu.llm.text.chat.prompt import spelled
from cera_wgpu.llm.text.turn import chat_turn

EACH = "{% for m in messages %}BODY{% endfor %}"
SHOWN = "{{ m.role }}:{{ m.content }};"
LATER = "m.role == 'system' and not loop.first"
REFUSE = "{{ raise_exception('no') }}"


def said(*pairs):
    return [dict(zip(("role", "content"), pair.split(":", 1))) for pair in pairs]


def history(*ids):
    calls = [{"id": id, "function": {"name": "f", "arguments": {}}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": "r"} for id in reversed(ids)]
    return [*HI, {"role": "assistant", "content": "c", "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("body", "prompt"),
    [
        (SHOWN, "system:A;user:B;assistant:c;system:B;user:d;"),
        (f"{{% if not ({LATER}) %}}{SHOWN}{{% endif %}}", "system:A\n\nB;user:B;assistant:c;user:d;"),
        (f"{{% if {LATER} %}}{REFUSE}{{% endif %}}{SHOWN}", "system:A\n\nB;user:B;assistant:c;user:d;"),
        (
            f"{{% if m.role == 'system' %}}{REFUSE}{{% endif %}}{SHOWN}",
            "user:A\n\nB\n\nB;assistant:c;user:d;",
        ),
        (f"{{% if m.role != 'system' %}}{SHOWN}{{% endif %}}", "user:A\n\nB\n\nB;assistant:c;user:d;"),
    ],
)
def test_every_system_message_reaches_the_prompt(body, prompt):
    messages = said("system:A", "user:B", "assistant:c", "system:B", "user:d")
    assert rendered(tokenizer(template=EACH.replace("BODY", body)), messages) == prompt


def test_a_template_that_demands_strict_turns_gets_them():
    check = f"{{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}}{REFUSE}{{% endif %}}"
    strict, free = (tokenizer(template=EACH.replace("BODY", body)) for body in (check + SHOWN, SHOWN))
    messages = said("user:a", "system:S", "user:b", "assistant:c", "assistant:d", "user:e")
    assert rendered(strict, messages) == "user:S\n\na\n\nb;assistant:c\n\nd;user:e;"
    assert rendered(free, messages) == "user:a;system:S;user:b;assistant:c;assistant:d;user:e;"
    check = f"{{% if m.role == 'user' and not loop.first %}}{REFUSE}{{% endif %}}{{# tool_calls #}}"
    mistral = tokenizer(template=EACH.replace("BODY", check + SHOWN))
    assert rendered(mistral, history("1") + said("user:d")) == "user:hi;assistant:c;tool:r\n\nd;"


@pytest.mark.parametrize("id", ["call_0", "call_1234", "abcDEF123"])
def test_mistral_gets_ids_of_nine_letters_or_digits(id):
    template = "{# [TOOL_CALLS] tojson #}{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}"
    assert re.fullmatch(r"([a-zA-Z0-9]{9}) \1", prompt := rendered(tokenizer(template=template), history(id)))
    assert (id in prompt) == id.isalnum()


def test_a_template_that_shows_one_call_gets_a_message_for_each():
    body = "{{ m.content }}{{ m.tool_calls[0].id if m.tool_calls }}{{ m.tool_call_id }} "
    assert rendered(tokenizer(template=EACH.replace("BODY", body)), history("1", "2")) == "hi 2 r2 c1 r1 "


def test_a_template_that_adds_a_default_to_a_string():
    text = tokenizer(template="{{ 'default: ' + tools[0].function.parameters.properties.a.default }}")
    assert rendered(text, HI, [tool(a={"type": "integer", "enum": [1, 2], "default": 2})]) == "default: 2"


def test_gemmas_turn_goes_on_after_a_result():
    text = tokenizer(template="{# <|tool_call>call: tool_calls #}{{ '<tool_response|>c<turn|>\\n' }}")
    assert rendered(text, history("1")).endswith("<turn|>\n<|turn>model\n")


def test_a_model_with_tools_is_told_the_schema_of_its_answer():
    text = speaker(FORMS["JSON in tags"][0])
    parts, _ = chat_turn(text, said("system:Be brief.", "user:hi"), TOOLS, schema=PLACE)
    assert re.match(r'(?s)Be brief\.\n\n.*JSON.*"x"', spelled(text, parts))
    assert spelled(text, chat_turn(text, HI, schema=PLACE)[0]) == "hi"


@pytest.mark.parametrize(("shown", "ending"), [("m.content", "It is "), ("m.content | trim", "It is")])
def test_the_last_message_is_continued(shown, ending):
    text = tokenizer(template=EACH.replace("BODY", f"{{{{ {shown} }}}}</s>") + "{{ add_generation_prompt }}")
    assert rendered(text, said("user:It is ", "assistant:It is "), continue_final_message=True).endswith(
        f"</s>{ending}"
    )
    with pytest.raises(cw.FormatError, match="from the assistant"):
        rendered(text, HI, continue_final_message=True)


@pytest.mark.parametrize(
    ("signs", "last", "reply", "parts"),
    [
        ("</think>", {"content": "a"}, "\n<think>b", ("\n<think>b", "")),
        ("</think>", {"content": "<think>a"}, "\nb</think>c", ("c", "\nb")),
        ("</think>", {"content": "", "reasoning_content": "a"}, " b</think>c", ("c", " b")),
        ("<|channel|>", {"content": "a"}, " b", (" b", "")),
    ],
)
def test_a_continued_reply_starts_where_the_message_ends(signs, last, reply, parts):
    text = speaker(signs, "{{ messages[1].reasoning_content }}{{ messages[1].content }}")
    _, turn = chat_turn(text, [*HI, {"role": "assistant", **last}], continue_final_message=True)
    assert parsed(turn, reply) == (*parts, [])


@pytest.mark.parametrize(("written", "rest"), [('{"x": ', "1}"), ("Here: ", '{"x": 1}')])
def test_a_grammar_goes_on_from_the_message_if_it_can(written, rest):
    text = speaker("</think>", "{{ messages[1].content }}")
    _, turn = chat_turn(text, said("user:hi", f"assistant:{written}"), continue_final_message=True)
    assert matches(grammars().compile(turn.grammar(text, PLACE), "schema", turn.written), rest)


def test_the_options_reach_a_model():
    model, messages = loaded(), said("user:hi", "assistant:It")
    ids = model.chat_ids(messages, continue_final_message=True)
    assert model.detokenize(ids).endswith("assistant\nIt")
    assert model.complete([messages], 3, continue_final_message=True)[0].ids == model.generate(ids, 3)
    # The model wants to write nothing but "a", and may do so until it starts a call.
    tools, bias = [tool(strict=True, on={"const": True})], {ord("a"): 100}
    assert model.complete([HI], 3, tools=tools, logit_bias=bias)[0].text == "aaa"
    options = {"variables": {"opening": "<think>"}, "logit_bias": bias, "stop": "a"}
    assert "".join(model.chat(HI, 3, **options)) == "<think>\naaa"
