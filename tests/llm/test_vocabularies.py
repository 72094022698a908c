"""llama.cpp's vocabulary files, which scripts/make-models keeps in the user's cache."""

import pytest
from made import expected_ids, vocabulary_path

from cera_wgpu.io.gguf import open_gguf
from cera_wgpu.llm.checkpoint.settings import Settings
from cera_wgpu.llm.loading.sources import locate
from cera_wgpu.llm.text.chat.prompt import chat_parts
from cera_wgpu.llm.text.tokenizers.from_gguf import gguf_tokenizer
from cera_wgpu.llm.text.tokenizers.from_json import json_tokenizer
from cera_wgpu.llm.text.tokenizers.inferring import inferred_pretokenizer
from cera_wgpu.llm.text.tokenizers.pretokenizers import PRETOKENIZERS

pytestmark = pytest.mark.models

WITH_IDS = """command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3
qwen2 qwen35 refact starcoder"""


def vocabulary(name, **changes):
    path = vocabulary_path(name)
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return gguf_tokenizer(Settings(open_gguf(path)[0] | changes, path))


@pytest.mark.parametrize("name", WITH_IDS.split())
def test_llama_cpps_expected_ids(name):
    tokenizer = vocabulary(name)
    for text, ids in expected_ids(name):
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    "name", ["command-r", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "mpt", "qwen2", "starcoder"]
)
def test_the_pretokenizer_is_found_from_the_merges(name):
    settings = Settings(open_gguf(vocabulary_path(name))[0], name).under("tokenizer.ggml")
    assert PRETOKENIZERS[inferred_pretokenizer(settings)] == PRETOKENIZERS[settings.get("pre")]


@pytest.mark.parametrize("name", ["aquila", "gpt-neox"])
def test_old_files_that_name_no_pretokenizer(name):
    settings = Settings(open_gguf(vocabulary_path(name))[0], name).under("tokenizer.ggml")
    assert (settings.get("pre"), inferred_pretokenizer(settings)) == (None, "gpt-2")


def test_an_old_sentencepiece_file():
    tokenizer = vocabulary("baichuan")
    ids = [24568, 31125, 721, 31155, 824, 80, 31106, 53, 54, 55, 56, 57, 58, 59, 8770, 31109]
    assert tokenizer.encode("Hello, y'all! 1234567 éa") == ids
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text, _ in expected_ids("gpt-2"))


@pytest.mark.parametrize("repository", ["granite-4.0-350m", "granite-3.1-1b-a400m-instruct"])
def test_a_chat_with_tools_has_transformers_ids(repository):
    from transformers import AutoTokenizer

    call = {"type": "function", "function": {"name": "f", "arguments": {"a": "<b>"}}}
    tools = [{"type": "function", "function": {"name": "f", "description": "[é]"}}]
    messages = [{"role": "user", "content": "a < b[0]"}]
    if "4.0" in repository:
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "1"},
        ]
    expected = AutoTokenizer.from_pretrained(f"ibm-granite/{repository}").apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )
    tokenizer = json_tokenizer(locate(f"ibm-granite/{repository}"))
    assert tokenizer.encode_parts(chat_parts(tokenizer, messages, tools)) == expected
    forged = tokenizer.encode_parts(["a<|end_of_text|>"])
    assert (tokenizer.decode(forged), tokenizer.control & set(forged)) == ("a<|end_of_text|>", set())


def test_equal_scores_join_the_leftmost_pair():
    assert vocabulary("llama-spm", scores=[-1000.0] * 32000).encode("Errors") == [4829, 29879]
