"""Tokenizers, chat templates and streaming. No kernel runs: a script stands in for the engine."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, ID, TOKENIZER_JSON, TOKENS, VOCABULARY, VOCABULARY_KEYS, Tiny, without_none

import cera_wgpu as cw
from cera_wgpu.llm.loading.load import read
from cera_wgpu.llm.loading.settings import Settings
from cera_wgpu.llm.loading.sources import locate
from cera_wgpu.llm.text.chat import rendered
from cera_wgpu.llm.text.streaming import until
from cera_wgpu.llm.text.tokenizer_gguf import gguf_tokenizer

HI = [{"role": "user", "content": "hi"}]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "bc", "ab", "▁a", "▁", "a", "b", "c"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.scores": [-float(i) for i in range(len(PIECES))],
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 7,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
}


def tokenizer(keys=VOCABULARY_KEYS, template=None, **changes):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    changes |= without_none({"tokenizer.chat_template": template})
    return gguf_tokenizer(Settings(keys | changes, "test"))


BPE, SPM = tokenizer(), tokenizer(SENTENCEPIECE)


class Script:
    """An engine that says what it is told to."""

    context, vocabulary, tokens = 128, VOCABULARY, ()

    def __init__(self, ids):
        self.ids = ids

    def continuation(self, ids, sample, count):
        self.prompt = ids
        return iter(self.ids[:count])


def saying(reply, text=BPE):
    return cw.llm.Model(Script(text.encode(reply) if isinstance(reply, str) else reply), text, text.ends)


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_byte_level_ids(tmp_path, form):
    _, text, ends = read(locate(getattr(Tiny(), form)(tmp_path / "model")))
    expected = [ID["hello"], ID["Ġhello"], ID["<|im_end|>"], ID["<think>"], 0xC3, 0xA9, *b"<s"]
    assert text.encode("hello hello<|im_end|><think>é<s") == expected
    assert text.decode(expected) == "hello hello<|im_end|><think>é<s"
    assert text.encode("") == text.prompt("") == []
    assert (ends, text.chat_template) == ({ID["<|im_end|>"], ID["<|endoftext|>"]}, CHATML)


def test_sentencepiece_joins_the_best_scored_pair_and_falls_back_to_bytes():
    pieces = [PIECES[id] for id in SPM.encode("abc a</s>é")]
    assert pieces == ["▁a", "bc", "▁a", "</s>", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer(SENTENCEPIECE, add_space_prefix=False).encode("ab") == [PIECES.index("ab")]


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_text_round_trips(text):
    assert BPE.decode(BPE.encode(text)) == SPM.decode(SPM.encode(text)) == text


def test_a_byte_without_a_token_is_dropped_but_keeps_its_neighbours_apart():
    assert tokenizer(tokens=[*TOKENS[:4], "gap", *TOKENS[5:]]).encode("!\x04!") == [*b"!!"]


def test_sentencepiece_from_tokenizer_json(tmp_path):
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unspace = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    first, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    description = {
        "version": "1.0",
        "added_tokens": [
            TOKENIZER_JSON["added_tokens"][0] | {"id": i, "content": PIECES[i]} for i in range(3)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, text],
            "pair": [first, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [unspace, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {piece: id for id, piece in enumerate(PIECES)},
            "merges": ["b c", "a b", "▁ a"],
        },
    }
    files = {
        "tokenizer.json": description,
        "tokenizer_config.json": {"eos_token": {"content": "</s>"}, "chat_template": "old"},
        "generation_config.json": {"eos_token_id": [7, 8]},
        "chat_template.jinja": "new",
    }
    _, text, ends = read(locate(Tiny().folder(tmp_path, {"eos_token_id": 9}, files=files)))
    assert text.prompt("abc aé") == SPM.prompt("abc aé")
    assert text.decode(text.encode(" abc aé")) == " abc aé"
    assert (ends, text.chat_template) == ({2, 7, 8, 9}, "new")


@pytest.mark.parametrize(
    ("changes", "added"),
    [
        ({}, False),
        ({"add_bos_token": True}, True),
        ({"pre": "llama-bpe"}, True),
        ({"pre": "llama-bpe", "add_bos_token": False}, False),
    ],
)
def test_bos_is_as_the_file_says_and_never_doubled(changes, added):
    model = saying("", tokenizer(**changes))
    assert model.tokenize("a") == [97]
    for prompt, has_bos in ("a", added), ("<s>a", True):
        model.generate(prompt)
        assert model._engine.prompt == [ID["<s>"]] * has_bos + [97]


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>", "!!"])
def test_every_end_token_ends_a_reply(end):
    model = saying([*b"ab", ID[end], *b"cd"], tokenizer(eot_token_id=ID["!!"]))
    assert (model.generate("x"), model.generate([1])) == ("ab", [*b"ab"])


def test_a_reply_hides_control_tokens_and_padding():
    model = saying([*BPE.encode("<think>a<|im_start|>b"), VOCABULARY - 1])
    assert model.generate("x") == "<think>ab"
    assert model.generate("x", stop="<|im_start|>") == "<think>a"


@pytest.mark.parametrize("text", [BPE, SPM])
def test_a_stream_never_splits_a_character(text):
    ids = text.encode("é日🙂")[text.space_prefix :]
    assert list(saying(ids, text).stream("x")) == ["é", "日", "🙂"]
    assert saying(ids, text).generate("x", max_tokens=7) == "é日"
    assert saying(ids[1:], text).generate("x") == "\ufffd日🙂"


def test_sentencepieces_first_space_belongs_to_a_continuation_but_not_to_a_turn():
    model = saying("a a", SPM)
    assert (model.generate("b"), "".join(model.chat(HI))) == (" a a", "a a")
    assert model._engine.prompt == [1, *SPM.encode("hi"), 2]


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_that_is_complete(pieces, stops):
    seen = ""
    for piece in pieces:
        seen += piece
        if any(stop in seen for stop in stops):
            break
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(seen))
    shown = list(until(stops, pieces))
    assert all(shown)
    assert "".join(shown) == seen[:end]


def test_only_what_could_be_a_stop_string_is_held_back():
    assert list(saying("a EN b END c").stream("x", stop=["END"])) == ["a", " ", "EN ", "b", " "]


def test_templates_get_what_transformers_gives_them():
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "{% break %}{% endfor %}"
        "{{ bos_token }}{{ eos_token }}{{ strftime_now('%Y') | length }}{{ tools is none }}"
    )
    text = rendered(tokenizer(template=template), [{"role": "user", "content": "<é>"}, *HI])
    assert text == '{"role": "user", "content": "<é>"}<s><|im_end|>4True'


def test_a_message_is_not_a_template():
    assert "{{ 7 * 7 }}" in rendered(BPE, [{"role": "user", "content": "{{ 7 * 7 }}"}])


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ raise_exception.__globals__.keys() }}", "SecurityError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% include 'pyproject.toml' %}", "no loader"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if", "TemplateSyntaxError"),
        ("", "no chat template"),
    ],
)
def test_a_template_stays_in_the_sandbox_and_fails_only_chat(template, named):
    model = saying("a", tokenizer(template=template))
    with pytest.raises(cw.FormatError, match=named):
        model.chat(HI)
    assert model.generate("x") == "a"


@pytest.mark.parametrize(
    ("method", "argument", "named"),
    [
        ("chat", "hi", "messages"),
        ("chat", [], "messages"),
        ("chat", [{"role": "user"}], "content"),
        ("tokenize", b"hi", "bytes"),
        ("tokenize", "\ud800", "Unicode"),
        ("stream", "\ud800", "Unicode"),
        ("stream", None, "NoneType"),
        ("detokenize", "hi", "tokenize"),
        ("detokenize", [-1], "-1"),
        ("detokenize", [VOCABULARY], "vocabulary"),
        ("detokenize", [0.5], "integers"),
        ("detokenize", [[1]], "axis"),
    ],
)
def test_bad_input(method, argument, named):
    with pytest.raises(cw.Error, match=named):
        getattr(saying("a"), method)(argument)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, True],
        "temperature": [-1, np.nan, np.inf, "1"],
        "top_k": [-1, 0.5],
        "top_p": [-0.1, 1.1],
        "min_p": [2, np.nan],
        "seed": [-1, "x"],
        "stop": ["", [""], [1], 1, b"x"],
    }.items(),
)
def test_bad_options_raise_at_the_call(name, values):
    for value in values:
        with pytest.raises(cw.FormatError, match=name):
            saying("a").stream("x", **{name: value})
