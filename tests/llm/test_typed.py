"""Typed functions as tools, and classes as schemas."""

import dataclasses
import datetime
import decimal
import enum
import pathlib
import subprocess
import sys
from functools import partial
from typing import Annotated, Literal

import pytest
from chatty import HI, PLAIN, loaded, path
from pydantic import BaseModel, Field, TypeAdapter
from speaking import compiled, matches

import cera_wgpu as cw
from cera_wgpu.llm.text.output import ToolCall
from cera_wgpu.llm.text.turn import Turn
from cera_wgpu.llm.text.typed import schema_as_dict, tools_as_dicts


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Size(enum.Enum):
    SMALL = "s"


class Person(BaseModel):
    """Someone."""

    title: str = Field(alias="Title", max_length=3)
    born: datetime.date | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    tags: set[int] = set()
    file: pathlib.Path | None = None
    price: decimal.Decimal | None = None
    counts: dict[Size, int] = {}
    friends: list["Person"] = []


@dataclasses.dataclass
class Flag:
    on: bool


def weather(title: Annotated[str, Field(description="A city")], unit: Literal["C", "F"] = "C") -> str:
    """Tells the weather.

    Only today's.
    """


def test_a_function_is_described_by_its_types_and_docstring():
    properties = {
        "title": {"description": "A city", "type": "string"},
        "unit": {"default": "C", "enum": ["C", "F"], "type": "string"},
    }
    schema = {
        "additionalProperties": False,
        "properties": properties,
        "required": ["title"],
        "type": "object",
    }
    function = {"name": "weather", "description": "Tells the weather.\n\nOnly today's.", "parameters": schema}
    expected = {"type": "function", "function": function}
    assert tools_as_dicts([weather, expected]) == [expected, expected]
    assert loaded().chat_ids(HI, tools=[weather]) == loaded().chat_ids(HI, tools=[expected])


def test_methods_coroutines_partials_and_classes_are_tools():
    class Shop:
        async def buy(self, count: "int", note=None): ...

    def log_in(session: Shop, user: str, *, password: str): ...

    def ping(): ...

    tools = tools_as_dicts([Shop().buy, partial(log_in, Shop(), password="secret"), ping, Flag, Person])
    found = {tool["function"]["name"]: list(tool["function"]["parameters"]["properties"]) for tool in tools}
    assert found.pop("Person")[0] == "Title"
    assert found == {"buy": ["count", "note"], "log_in": ["user"], "ping": [], "Flag": ["on"]}
    assert [tool["function"].get("description") for tool in tools] == [None] * 4 + ["Someone."]
    assert "secret" not in str(tools)


def positional(a: int, /): ...
def opaque(a: subprocess.Popen): ...
def undefined(a: "Absent"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": [lambda a: a]}, "has a name"),
        ({"tools": [positional]}, "by name"),
        ({"tools": [opaque]}, "opaque.*Popen"),
        ({"tools": [undefined]}, "Absent"),
        ({"tools": weather}, "must be a list"),
        ({"schema": Cat(kind="cat")}, "a dict, or a class"),
        ({"schema": subprocess.Popen}, "Popen"),
    ],
)
def test_what_has_no_schema_is_named(options, named):
    with pytest.raises(cw.FormatError, match=named):
        loaded().complete([HI], **options)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Person, '{"Title": "Dr", "born": "2001-02-03", "pet": {"kind": "dog"}}', '{"Title": "Prof"}'),
        (Person, '{"Title": "", "tags": [1], "file": "a", "price": "1.5"}', '{"Title": "", "other": 1}'),
        (Person, '{"Title": "", "counts": {"s": 1}, "friends": [{"Title": ""}]}', '{"title": ""}'),
        (list[Flag], '[{"on": true}]', '[{"on": 1}]'),
        (Size, '"s"', '"l"'),
    ],
)
def test_a_class_holds_the_reply(kind, good, bad):
    TypeAdapter(kind).validate_json(good)
    schema = schema_as_dict(kind)
    assert [matches(compiled(Turn(), schema=schema), text) for text in (good, bad)] == [True, False]


def test_a_model_answers_and_calls_with_types():
    def switch(on: bool): ...

    options = {"logit_bias": {10: -100, 116: 50}, "variables": PLAIN}
    (answer,) = loaded().complete([HI], schema=Flag, **options)
    assert TypeAdapter(Flag).validate_json(answer.text) == Flag(True)
    (reply,) = loaded().complete([HI], tools=[weather, switch], tool_choice=switch, **options)
    assert reply.tool_calls[0] == ("switch", {"on": True})


def test_dicts_need_no_pydantic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    tools = [{"type": "function", "function": {"name": "f"}}]
    for options in {"tools": tools}, {"schema": {"type": "object"}}:
        assert loaded().complete([HI], 1, **options)[0].ids
    with pytest.raises(cw.Error, match="pip install pydantic"):
        loaded().complete([HI], tools=[weather])


def test_a_reply_prints_what_matters():
    calls = [ToolCall("weather", {"city": "Oslo", "days": 2})]
    reply = cw.llm.Reply("Wait.", list(range(50)), "tool_calls", 9, None, None, "", calls)
    assert str(reply) == "Wait.\nweather(city='Oslo', days=2)"
    shown = (
        f"text='Wait.', finish='tool_calls', tool_calls={calls}, ids=[0, 1, 2, 3, 4, 5, ...], 9 + 50 tokens"
    )
    assert repr(reply) == f"Reply({shown})"


def test_a_model_prints_what_it_is_and_where_it_runs():
    with cw.llm.load(path(), "q8_0") as model:
        facts = "'tiny.gguf', llama, 121k parameters, q8_0, context=128, vocabulary=272"
        assert repr(model) == f"Model({facts}, on {model.device.adapter.name})"
        assert str(model) == f"{model!r}\n{model.plan}"
    assert str(model) == f"Model({facts}, closed)"
