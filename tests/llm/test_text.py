"""Tokenizers, and the text of a reply. No model runs."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, ID, TOKENIZER_JSON, TOKENS, VOCABULARY, VOCABULARY_KEYS, Tiny, without_none

import cera_wgpu as cw
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.sources import locate
from cera_wgpu.llm.text.reader import ReplyReader
from cera_wgpu.llm.text.tokenizers.from_gguf import gguf_tokenizer
from cera_wgpu.llm.text.tokenizers.from_json import configured_ends, json_tokenizer
from cera_wgpu.llm.text.tokenizers.pretokenizers import PRETOKENIZERS
from cera_wgpu.llm.text.tokenizers.to_gguf import gguf_vocabulary
from cera_wgpu.llm.text.turn import Turn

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


def with_tokens(tokens, kind=3, **changes):
    kinds = VOCABULARY_KEYS["tokenizer.ggml.token_type"] + [kind] * len(tokens)
    return tokenizer(tokens=TOKENS + tokens, token_type=kinds, **changes)


def from_folder(path, **files):
    return json_tokenizer(locate(Tiny().folder(path, files={f"{k}.json": v for k, v in files.items()})))


def streamed(reply, stops=(), text=BPE, strip=False):
    reader, pieces = ReplyReader(text, Turn(), tuple(stops), strip), []
    for id in text.encode(reply) if isinstance(reply, str) else reply:
        reader.feed(id)
        pieces.append(reader.read().text)
    reader.end()
    return [piece for piece in (*pieces, reader.read().text) if piece]


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_byte_level_ids(tmp_path, form):
    text = BPE if form == "gguf" else from_folder(tmp_path)
    expected = [ID["hello"], ID["Ġhello"], ID["<|im_end|>"], ID["<think>"], 0xC3, 0xA9, *b"<s"]
    assert text.encode("hello hello<|im_end|><think>é<s") == expected
    assert text.decode(expected) == "hello hello<|im_end|><think>é<s"
    assert text.encode("") == text.prompt("") == []
    assert (text.ends, text.chat_template) == ({ID["<|im_end|>"], ID["<|endoftext|>"]}, CHATML)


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
    folder = locate(Tiny().folder(tmp_path, {"eos_token_id": 9}, files=files))
    text, ends = json_tokenizer(folder), configured_ends(folder)
    assert text.prompt("abc aé") == SPM.prompt("abc aé")
    assert text.decode(text.encode(" abc aé")) == " abc aé"
    assert (text.ends, ends, text.chat_template) == ({2}, {7, 8, 9}, "new")
    assert text.encode_parts([1, "a</s>", 2]) == SPM.encode_parts([1, "a</s>", 2])


def test_gemmas_added_runs_of_spaces_are_spaces_also_when_saved(tmp_path):
    run = TOKENIZER_JSON["added_tokens"][-1] | {"id": len(PIECES), "content": "▁▁"}
    unspace = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    description = {
        "version": "1.0",
        "added_tokens": [run],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [unspace, {"type": "ByteFallback"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {piece: id for id, piece in enumerate(PIECES)},
            "merges": ["▁ ▁", "b c", "a b", "▁ a"],
        },
    }
    text = from_folder(tmp_path, tokenizer=description, tokenizer_config={})
    saved = tokenizer(gguf_vocabulary(locate(tmp_path), text, len(PIECES) + 1, frozenset()))
    for each in text, saved:
        assert each.encode("    b") == [run["id"], run["id"], PIECES.index("b")]
        assert each.decode(each.encode("    b")) == "    b"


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
    text = tokenizer(**changes)
    assert text.encode("a") == [97]
    assert (text.prompt("a"), text.prompt("<s>a")) == ([ID["<s>"]] * added + [97], [ID["<s>"], 97])


def test_equal_scores_join_the_leftmost_pair():
    text = tokenizer(SENTENCEPIECE, scores=[-1000.0] * len(PIECES), add_space_prefix=False)
    assert [PIECES[id] for id in text.encode("abc")] == ["ab", "c"]


@given(
    st.text("ab ", max_size=12), st.dictionaries(st.text("ab▁", min_size=2, max_size=3), st.integers(0, 2))
)
def test_sentencepiece_is_its_definition(text, scores):
    scores, pieces = scores | dict.fromkeys("ab▁", 0), list(text.replace(" ", "▁"))
    while pairs := [(-scores[a + b], i) for i, (a, b) in enumerate(pairwise(pieces)) if a + b in scores]:
        _, i = min(pairs)
        pieces[i : i + 2] = [pieces[i] + pieces[i + 1]]
    vocabulary = {"tokens": [*scores], "scores": [*scores.values()], "token_type": None}
    ids = tokenizer(SENTENCEPIECE, add_space_prefix=False, **vocabulary).encode(text)
    assert [[*scores][id] for id in ids] == pieces


def test_no_merge_makes_a_control_token():
    text = tokenizer(SENTENCEPIECE, tokens=[*PIECES[:-3], "<", "s>", "s"], add_space_prefix=False)
    assert text.decode(ids := text.encode_parts(["<s>"])) == "<s>"
    assert text.bos not in ids


CHANGING = "mmbert", "soprano", "whitespace"


@pytest.mark.parametrize(
    ("pre", "keys", "text", "pieces"),
    [
        (
            "mmbert",
            {},
            "ab  a\nb <mask>é",
            ["▁ab", "▁", "▁a", "\n", "▁", "b", "<mask>", "▁", "<0xC3>", "<0xA9>"],
        ),
        ("soprano", {}, "AB \t a11Σ☃☃", ["ab", " ", "a", "1", "1", "σ", "<unk>", "<unk>"]),
        ("whitespace", {"model": "whitespace"}, " ab\u3000a\nB11 ", ["ab", "a", "<0x42>", "11"]),
        ("whitespace", {"model": "whitespace", "normalizer.lowercase": True}, "A B AB", ["a", "b", "ab"]),
    ],
)
def test_pretokenizers_that_change_the_text(pre, keys, text, pieces):
    merges = ["a b", "▁ ▁", "▁ ab", "▁ a", "1 1"]
    tokens = ["<unk>", "<mask>", *PIECES[3:259], *"ab1σ▁ \n", *(pair.replace(" ", "") for pair in merges)]
    kinds = [3, 3] + [1] * (len(tokens) - 2)
    keys = {"model": "gpt2", "pre": pre, "merges": merges, "unknown_token_id": 0} | keys
    ids = tokenizer({}, tokens=tokens, token_type=kinds, **keys).encode(text)
    assert [tokens[id] for id in ids] == pieces


def test_nemotrons_embedder_drops_a_non_joiner_after_a_bracket():
    ids = tokenizer(pre="nemotron-3.5-embed", bos_token_id=1).encode("[\u200ca <\u200cb\u200c")
    assert BPE.decode(ids) == "[a <b\u200c"


@pytest.mark.parametrize(
    "family", {family: name for name, family in PRETOKENIZERS.items() if name not in CHANGING}.values()
)
def test_every_pretokenizer_keeps_the_text(family):
    text = tokenizer(SENTENCEPIECE, model="gpt2", pre=family, merges=[], bos_token_id=1)
    text = tokenizer(pre=family) if text.byte_level else text
    sample = "It's  HTMLParser's 1234567½\r\n\n  日本語かな 한글 e\u0301 ... a/b\t "
    assert text.decode(text.encode(sample)) == sample


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", ["get", "Name's", " ", "123", "4"]),
        ("tekken", ["get", "Name", "'s", " ", "1", "2", "3", "4"]),
        ("tekken-num3", ["get", "Name", "'s", " ", "1", "234"]),
        ("lfm2", ["getName", "'s", " ", "123", "4"]),
        ("superbpe", ["getName's ", "1", "234"]),
        ("bloom", ["getName's", " 1234"]),
    ],
)
def test_where_words_are_cut(pre, words):
    whole = "".join(words).replace(" ", "Ġ")
    spans = [whole[i:j] for i in range(len(whole)) for j in range(i + 2, len(whole) + 1)]
    merges = [f"{span[:cut]} {span[cut:]}" for span in spans for cut in range(1, len(span))]
    text = with_tokens(spans, 1, pre=pre, merges=merges)
    assert [text.decode([id]) for id in text.encode("".join(words))] == words


def test_phi3s_tokens_swallow_the_white_space_after_them():
    text = tokenizer(SENTENCEPIECE | {"general.name": "Phi 3.5 Mini Instruct"})
    assert text.encode("</s>\n a<s>\na") == SPM.encode("</s>a<s>\na")


def test_a_token_that_only_tokenizer_config_declares(tmp_path):
    declared = {str(VOCABULARY - 1): {"content": "<|new|>", "special": True}}
    text = from_folder(tmp_path, tokenizer_config={"added_tokens_decoder": declared, "eos_token": "<|new|>"})
    assert text.encode("a<|new|><think>") == [97, VOCABULARY - 1, ID["<think>"]]
    assert VOCABULARY - 1 in text.control & text.ends


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|end|>", "<turn|>"])
def test_end_tokens_that_no_key_names(end):
    assert with_tokens([end], 1, eot_token_id=7).ends == BPE.ends | {7, len(TOKENS)}


def test_the_end_of_one_of_gpt_osss_messages_is_not_the_end_of_its_reply():
    text = with_tokens(["<|return|>", "<|call|>", "<|end|>"])
    assert text.ends == BPE.ends | {len(TOKENS), len(TOKENS) + 1}


def test_endless_white_space_is_refused():
    with pytest.raises(cw.LimitError, match="white space"):
        BPE.encode(" " * 2_000_000 + "a")
    assert BPE.encode(" " * 500_000 + "a") == [32] * 500_000 + [97]


def test_a_reply_hides_control_tokens_and_padding():
    assert "".join(streamed([*BPE.encode("<think>a<|im_start|>b"), VOCABULARY - 1])) == "<think>ab"


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "a\n"),
        ("\n<|im_start|>user", "a"),
        ("<|im_start|>system", "a\nuser"),
        ("\nuser", "a"),
        ("im_start", "a\nuser"),
    ],
)
def test_a_stop_string_can_hold_a_control_token(stop, text):
    assert "".join(streamed("a\n<|im_start|>user", [stop])) == text


@pytest.mark.parametrize("text", [BPE, SPM])
def test_a_stream_never_splits_a_character(text):
    ids = text.encode("é日🙂")[text.space_prefix :]
    assert streamed(ids, text=text) == ["é", "日", "🙂"]
    assert streamed(ids[:7], text=text) == ["é", "日"]
    assert "".join(streamed(ids[1:], text=text)) == "\ufffd日🙂"


@given(st.text("helo", max_size=12), st.lists(st.text("helo", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_that_is_complete(reply, stops):
    seen = ""
    for id in BPE.encode(reply):
        seen += BPE.decode([id])
        if any(stop in seen for stop in stops):
            break
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(seen))
    assert "".join(streamed(reply, stops)) == seen[:end]


def test_only_what_could_be_a_stop_string_is_held_back():
    assert streamed("a EN b END c", ["END"]) == ["a", " ", "EN ", "b", " "]
