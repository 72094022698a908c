"""LoRA adapters, from PEFT and from GGUF, against float64 with the adapter merged."""

import json
from functools import cache

import gguf
import numpy as np
import pytest
import served
import tiny_bert
from safetensors.numpy import save_file
from tiny import HEAD, HIDDEN, IDS, VOCABULARY, WIDTH, Tiny, assert_logits, decoded, rounding

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.llm.checkpoint.entries import floats
from cera_wgpu.llm.loading.files import model_files
from cera_wgpu.llm.saving import save_model
from cera_wgpu.planning import adapted_gemv
from cera_wgpu.server import create_app

Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
EMBEDDING_PAIR = "lora_embedding_A", "lora_embedding_B"
RNG = np.random.default_rng(0)


def pair(module, rows, columns, rank=4, kinds=("lora_A.weight", "lora_B.weight")):
    """Returns the adapter's two tensors, and their product."""
    a, b = (RNG.normal(0, 0.1, shape).astype(np.float32) for shape in ((rank, columns), (rows, rank)))
    return {f"{module}.{kinds[0]}": a, f"{module}.{kinds[1]}": b}, b @ a


def peft(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({f"base_model.model.{k}": v for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def adapted(folder, tensors, tiny=None, **config):
    return peft((tiny or Tiny()).folder(folder), tensors, **config)


def values(source, name):
    """Returns a tensor of the file that saving the source gives."""
    if source.is_dir():
        save_model(model_files(source), source := source / "saved.gguf")
    entry = model_files(source).checkpoint.tensors[name]
    result = floats(entry, 0, entry.nbytes // 4).reshape(entry.shape).copy()
    source.unlink()
    return result


@cache
def finetune(rank, *endings):
    """Returns an adapter of the modules with these endings, and Q8_0 weights with it merged."""
    tiny, tensors = Tiny(), {}
    for name, matrix in tiny.weights.items():
        if matrix.ndim == 2:
            matrix[:] = rounding("q8_0")(matrix)
        if (module := name.removesuffix(".weight")).endswith(endings):
            is_table = "embed" in name
            own, change = pair(module, *matrix.shape[:: 1 - 2 * is_table], rank, *[EMBEDDING_PAIR] * is_table)
            tensors |= own
            matrix += 8 / rank * (change.T if is_table else change)
    return tensors, tiny


def as_gguf(path, tensors, dtype="f32", **keys):
    """As convert_lora_to_gguf.py writes it, with the rows of Q and K in pairs."""
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, matrix in tensors.items():
        module, part = name.split(".lora_")
        if part == "B.weight" and module.endswith(("q_proj", "k_proj")):
            matrix = matrix.reshape(-1, 2, HEAD // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)
        matrix = np.ascontiguousarray(matrix.T if part == "embedding_A" else matrix)
        letter = part.removeprefix("embedding_")[0].lower()
        stored[f"{names.get_name(module)}.weight.lora_{letter}"] = (
            cw.quantize(matrix, dtype) if dtype != "f32" else matrix
        )
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.lora.alpha": 8.0}
    cw.save_gguf(path, stored, metadata | keys)
    return path


FINETUNES = {"all": (4, "proj", "embed_tokens", "lm_head"), "some": (9, "k_proj", "up_proj"), None: (1,)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    lora = {"all": as_gguf(root / "all.gguf", finetune(*FINETUNES["all"])[0])}
    lora["some"] = peft(root / "some", finetune(*FINETUNES["some"])[0], r=9)
    return Tiny().gguf(root / "base.gguf", dtype="Q8_0"), lora


@pytest.fixture(scope="module")
def model(sources):
    return cw.llm.load(sources[0], context=512, precision="exact", lora=sources[1])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_server_lists_each_as_a_model(model):
    with served.running(create_app({"base": model})) as (_, client):
        assert [each.id for each in client.models.list()] == ["base", "all", "some"]
        for name in "base", "all", "some":
            reply = client.completions.create(model=name, prompt=IDS, max_tokens=1, temperature=0, logprobs=0)
            (own,) = model.complete([IDS], 1, logprobs=0, lora=None if name == "base" else name)
            assert reply.model == name
            assert reply.choices[0].logprobs.token_logprobs == pytest.approx(own.logprobs, abs=1e-4)
        assert served.fetch(client, "/v1/completions", {"model": "al", "prompt": IDS}).status == 404
    with pytest.raises(cw.FormatError, match="'all' has the name of a model"):
        create_app({"all": model})


def test_the_flag(model, sources, capsys):
    def run(*adapters):
        flags = [f"--lora={each}" for each in adapters]
        status = main(
            ["run", str(sources[0]), "ab", "--raw", "-n4", "--precision=exact", "--context=512", *flags]
        )
        return capsys.readouterr()[status]

    path, expected = sources[1]["all"], model.generate("ab", 4, lora="all")
    assert run(path) == run(f"all={path}") == f"{expected}\n" != run()
    assert "run takes one --lora" in run(f"a={path}", f"b={path}")


@pytest.mark.parametrize("name", FINETUNES)
def test_each_adapter_over_quantized_weights(model, name):
    assert_logits(model.logits(IDS, lora=name), finetune(*FINETUNES[name])[1].logits(IDS))


def test_adapters_share_steps_and_never_pages(model):
    names, steps = ["all", None, "some", "all"], model.engine.steps
    replies = model.complete([IDS] * 4, 5, lora=names, logprobs=0)
    assert model.engine.steps - steps <= 6
    for name, reply in zip(names, replies):
        tiny = finetune(*FINETUNES[name])[1]
        assert reply.ids == tiny.greedy(IDS, 5) == model.generate(IDS, 5, lora=name)
        logits = tiny.logits(IDS + reply.ids)[len(IDS) - 1 : -1]
        np.testing.assert_allclose(reply.logprobs, logits.max(1) - np.log(np.exp(logits).sum(1)), atol=1e-4)
    assert len({tuple(reply.ids) for reply in replies}) == 3


def test_adapters_count_in_the_plan_and_leave_other_calls_alone(model, sources):
    base = cw.llm.load(sources[0], context=512, precision="exact")
    np.testing.assert_array_equal(model.logits(IDS), base.logits(IDS))
    assert model.plan.device_bytes[0] - base.plan.device_bytes[0] > 2 * 4 * 8 * 2 * 3 * (WIDTH + HIDDEN)


@pytest.mark.parametrize("in_the_gemv", [False, True])
def test_one_adapter_for_everything_token_by_token(sources, tmp_path, device, monkeypatch, in_the_gemv):
    monkeypatch.setattr(adapted_gemv, "POLLS", {device.profile.family: 100} if in_the_gemv else {})
    tensors, expected = finetune(*FINETUNES["all"])
    model = cw.llm.load(
        sources[0], lora=peft(tmp_path, tensors) / "adapter_model.safetensors", precision="exact"
    )
    assert_logits(decoded(model, IDS[:1], IDS[1:6]), expected.logits(IDS[:5]))
    with pytest.raises(cw.FormatError, match=r"to be saved, an adapter must be merged.*q8_0"):
        model.save(tmp_path / "a.gguf")


def test_what_a_call_refuses(model, tmp_path):
    for call, message in [
        (lambda: model.generate("a", lora="al"), r"no adapter 'al'.*all, some"),
        (lambda: model.generate("a", lora=["all"]), "only complete takes a list"),
        (lambda: model.complete(["a", "b"], lora=["all"]), "1 names for 2 prompts"),
        (lambda: model.save(tmp_path / "a.gguf"), "this one has all, some"),
    ]:
        with pytest.raises(cw.FormatError, match=message):
            call()


def test_what_a_source_refuses(sources, tmp_path):
    base, tensors = sources[0], pair(UP, HIDDEN, WIDTH)[0]
    table, stored = Tiny().weights["model.embed_tokens.weight"], "model.embed_tokens.base_layer.weight"
    model_files(base, lora={"a": peft(tmp_path / "copy", tensors | {stored: table})})
    dora = tensors | {f"{UP}.lora_magnitude_vector": np.ones(HIDDEN, np.float32)}
    other = {"general.architecture": "qwen2"}
    for lora, message in [
        ([base], "a path, or a dict"),
        (base, "no adapter"),
        (as_gguf(tmp_path / "a.gguf", tensors, **other), "for a 'qwen2' model"),
        (as_gguf(tmp_path / "b.gguf", pair(UP, HIDDEN, 8)[0]), r"does not fit 'blk.1.ffn_up.weight'"),
        (peft(tmp_path / "c", pair("model.layers.0.mlp.experts.0.up_proj", 8, 8)[0]), r"experts\.0\.up_proj"),
        (peft(tmp_path / "d", dora, use_dora=True), "use_dora must be merged"),
        ({"a": tmp_path / "d"}, "has use_dora, so it cannot be chosen"),
        ({"a": peft(tmp_path / "e", tensors | {stored: table[::-1].copy()})}, "replaces 'embed_tokens"),
    ]:
        with pytest.raises(cw.FormatError, match=message):
            model_files(base, lora=lora)
    with pytest.raises(cw.FormatError, match="'a' has NaN"):
        cw.llm.load(base, lora={"a": peft(tmp_path / "f", {k: v * np.nan for k, v in tensors.items()})})


def test_a_quantized_adapter_without_an_alpha_is_merged_to_save(tmp_path):
    tensors = pair(UP, HIDDEN, WIDTH, rank=32)[0]
    a, b = map(rounding("q8_0"), tensors.values())
    lora = as_gguf(tmp_path / "lora.gguf", tensors, "q8_0", **{"adapter.lora.alpha": 0.0})
    save_model(model_files(Tiny().gguf(tmp_path / "base.gguf"), lora=lora), tmp_path / "a.gguf")
    expected = Tiny().weights[f"{UP}.weight"] + b @ a
    np.testing.assert_allclose(values(tmp_path / "a.gguf", "blk.1.ffn_up.weight"), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["scaled", "mixed"])
def test_matrices_that_cannot_share_a_kernel(tmp_path, kind):
    """NVFP4's files have a scale beside each matrix, and a gate can be quantized where up is not."""
    tensors, expected = finetune(*FINETUNES["some"])
    file = cw.load_gguf(Tiny().gguf(tmp_path / "base.gguf", dtype="Q8_0"))
    weights = dict(file)
    for name in "blk.0.ffn_up", *["blk.0.attn_k"] * (kind == "scaled"):
        weights[f"{name}.weight"] = file[f"{name}.weight"].numpy() / (2 if kind == "scaled" else 1)
        weights |= {f"{name}.scale": np.full(1, 2, np.float32)} if kind == "scaled" else {}
    cw.save_gguf(tmp_path / "odd.gguf", weights, file.metadata)
    model = cw.llm.load(tmp_path / "odd.gguf", precision="exact", lora=peft(tmp_path / "a", tensors, r=9))
    assert_logits(model.logits(IDS), expected.logits(IDS))


def test_an_encoders_adapter_is_merged(tmp_path):
    tensors, change = pair(f"{tiny_bert.LAYER}.intermediate.dense", 64, 32)
    expected = tiny_bert.WEIGHTS[f"{tiny_bert.LAYER}.intermediate.dense.weight"] + 2 * change
    np.testing.assert_allclose(
        values(peft(tiny_bert.folder(tmp_path), tensors), "blk.0.ffn_up.weight"), expected, atol=1e-6
    )
    with pytest.raises(cw.FormatError, match="one adapter for everything"):
        model_files(tmp_path, lora={"a": tmp_path})


def test_it_is_applied_and_saved(tmp_path):
    (q, q_change), (up, up_change) = pair(Q, 128, WIDTH), pair(UP, HIDDEN, WIDTH, rank=9)
    patterns = {"rank_pattern": {"up_proj": 9}, "alpha_pattern": {r"layers\.0\..*": 2, "proj": 99}}
    model = cw.llm.load(adapted(tmp_path, q | up, use_rslora=True, **patterns), precision="exact")
    expected = Tiny()
    expected.weights[f"{Q}.weight"] += 2 / 2 * q_change
    expected.weights[f"{UP}.weight"] += 8 / 3 * up_change
    assert_logits(model.logits(IDS), expected.logits(IDS))
    model.save(tmp_path / "a.gguf")
    np.testing.assert_allclose(
        values(tmp_path / "a.gguf", "blk.1.ffn_up.weight"), expected.weights[f"{UP}.weight"], atol=1e-6
    )
    with pytest.raises(cw.FormatError, match="source"):
        model.save(tmp_path / "adapter_model.safetensors")


def test_an_embeddings_adapter_leaves_a_tied_head_as_it_was(tmp_path):
    tensors, change = pair(
        "model.embed_tokens", WIDTH, VOCABULARY, kinds=("lora_embedding_A", "lora_embedding_B")
    )
    tiny, norm = Tiny(tied=True), np.full(WIDTH, 2, np.float32)
    folder, table = (
        adapted(tmp_path, tensors | {"model.norm.weight": norm}, tiny),
        tiny.weights["model.embed_tokens.weight"],
    )
    np.testing.assert_allclose(values(folder, "token_embd.weight"), table + 2 * change.T, atol=1e-6)
    assert np.array_equal(values(folder, "output.weight"), table)
    assert np.array_equal(values(folder, "output_norm.weight"), norm)


def test_dora_sets_the_length_of_each_row(tmp_path):
    (tensors, change), lengths = pair(UP, HIDDEN, WIDTH), np.linspace(1, 2, HIDDEN, dtype=np.float32)
    folder = adapted(tmp_path, tensors | {f"{UP}.lora_magnitude_vector": lengths}, use_dora=True)
    rows = Tiny().weights[f"{UP}.weight"] + 2 * change
    expected = rows * (lengths / np.linalg.norm(rows, axis=1))[:, None]
    np.testing.assert_allclose(values(folder, "blk.1.ffn_up.weight"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "config", "removed", "named"),
    [
        (UP, {"peft_type": "IA3"}, None, "IA3"),
        (UP, {"init_lora_weights": "pissa"}, None, "pissa"),
        (UP, {"alora_invocation_tokens": [1]}, None, "alora_invocation_tokens"),
        (UP, {"use_dora": True}, None, "use_dora"),
        (UP, {"r": 5}, None, "rank 5"),
        (UP, {"rank_pattern": {"(": 4}}, None, "invalid pattern"),
        (Q, {}, None, "does not fit.*q_proj"),
        ("model.layers.7.mlp.up_proj", {}, None, "layers.7"),
        (UP, {}, "adapter_model.safetensors", "adapter_model.safetensors"),
        (UP, {}, "adapter_config.json", "adapter_config.json"),
        (UP, {"base_model_name_or_path": "a/b"}, "config.json", "only an adapter.*a/b"),
    ],
)
def test_what_cannot_be_applied_is_refused(tmp_path, module, config, removed, named):
    adapted(tmp_path, pair(module, HIDDEN, WIDTH)[0], **config)
    if removed:
        (tmp_path / removed).unlink()
    with pytest.raises(cw.FormatError, match=named):
        model_files(tmp_path)


def test_an_adapter_beside_a_gguf_is_not_passed_over(tmp_path):
    (adapted(tmp_path, pair(UP, HIDDEN, WIDTH)[0]) / "model.safetensors").unlink()
    Tiny().gguf(tmp_path / "m.gguf")
    with pytest.raises(cw.FormatError, match=r"adapter.*m\.gguf"):
        model_files(tmp_path)
