"""Models that do not fit: in host memory, over several devices, and with a cache that grows."""

import gc
import logging
import re

import numpy as np
import pytest
import tiny_bert
from families import IDS, RECORDED, RECORDS, check_serving, recorded_folder
from tiny import Tiny, assert_logits

import cera_wgpu as cw
from cera_wgpu.cli import main
from cera_wgpu.llm.loading.sizes import parsed
from cera_wgpu.runtime.memory import Memory, make_room
from cera_wgpu.runtime.stream import Stream

EXACT = {"context": 4096, "precision": "exact"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: recorded_folder(family, tmp_path_factory.mktemp(family)) for family in RECORDED}


@pytest.fixture(scope="module")
def second(open_device):
    return open_device(max_bind_groups=2)  # which is another Device, with the same kernels


@pytest.fixture(autouse=True)
def memory_may_be_short(no_kernel_falls_back, caplog):
    yield
    records = caplog.get_records("call")
    records[:] = [record for record in records if not record.getMessage().startswith("memory is short")]


@pytest.fixture
def hosting(device):
    if not device.binds_host_memory:
        pytest.skip("this route cannot bind host memory")


def least(source, **options):
    """The memory with which nearly every weight is on the host, and steps still have their usual size."""
    whole = cw.llm.plan(source, **options).device_bytes[0]
    with pytest.raises(cw.LimitError):
        cw.llm.plan(source, memory=1, **options)
    return whole - sum(file.stat().st_size for file in source.iterdir()) * 3 // 4


def expert_caches(model):
    mlps = (layer.mlp for layer in model.engine.runner.network.layers)
    return [mlp.experts.cache for mlp in mlps]


@pytest.mark.parametrize("family", RECORDED)
def test_weights_in_host_memory_give_the_same_logits(folders, device, hosting, family):
    gc.collect()
    before, memory = device.memory_used, least(folders[family], **EXACT)
    with cw.llm.load(folders[family], **EXACT, memory=memory) as model:
        assert model.plan == cw.llm.plan(folders[family], **EXACT, memory=memory)
        assert model.plan.host_bytes > 0 and model.plan.device_bytes[0] <= memory
        logits = model.logits(IDS)
    assert device.memory_used == before
    assert_logits(logits[:, :6], np.array(RECORDS[family]["logits"]))
    assert logits.tolist() == cw.llm.load(folders[family], **EXACT).logits(IDS).tolist()


@pytest.fixture
def exact_sizes(device):
    if not device.profile.cpu:
        pytest.skip("a GPU's allocator rounds such small buffers up")


def test_experts_go_first_and_are_cached(folders, hosting, exact_sizes, caplog):
    source, experts = folders["qwen35moe"], 2 * 4 * 3 * 96 * 128 * 4
    whole = cw.llm.load(source, **EXACT)
    with caplog.at_level(logging.INFO, "cera_wgpu"):
        model = cw.llm.load(source, **EXACT, memory=whole.plan.device_bytes[0] - experts // 2)
    (line,) = (record.getMessage() for record in caplog.records if "memory" in record.getMessage())
    assert line == "memory is short, so 1.12 MiB of experts are in host memory; the device caches 50% of them"
    assert model.plan.host_bytes == experts and "Host memory" in str(model.plan)
    for prompts in [IDS], [IDS[:1]]:
        ours, theirs = (each.complete(prompts, 12, logprobs=0)[0] for each in (model, whole))
        assert (ours.ids, ours.logprobs) == (theirs.ids, theirs.logprobs)
    assert all(0 < found < used for used, found in (cache.counts() for cache in expert_caches(model)))


def test_a_device_that_cannot_bind_host_memory_hands_over_to_one_that_can(folders, device, second, hosting):
    class Unable(cw.Device):
        binds_host_memory, on_wgpu = False, device

    unable = Unable.__new__(Unable)
    unable.__dict__ = second.__dict__
    assert cw.llm.load(folders["lfm2"], **EXACT, device=unable).device is unable
    model = cw.llm.load(folders["lfm2"], **EXACT, device=unable, memory=least(folders["lfm2"], **EXACT))
    assert model.device is device and "wgpu runs it" in str(model.plan)


@pytest.mark.parametrize("family", ["gemma4", "lfm2"])
def test_layers_over_two_devices(folders, device, second, family):
    whole, before = cw.llm.load(folders[family], **EXACT), second.memory_used
    with cw.llm.load(folders[family], **EXACT, device=[device, second]) as model:
        assert len(model.plan.device_bytes) == 2 and second.memory_used > before
        assert model.logits(IDS).tolist() == whole.logits(IDS).tolist()
        if family == "lfm2":
            check_serving(model, whole.logits)
    assert second.memory_used == before


def test_the_cache_grows_under_recorded_steps_and_within_the_plan(tmp_path, device):
    tiny = Tiny()
    path = tiny.gguf(tmp_path / "m")
    gc.collect()
    before, model = device.memory_used, cw.llm.load(path, context=2048, precision="exact")
    first, reply = model.generate(IDS[:3], 20), model.stream(IDS[:3], 20)
    begun, empty = [next(reply) for _ in range(5)], device.memory_used
    (stage,) = model.engine.runner.stages
    recorded, scratch = dict(stage.steps._recordings), list(stage.steps.arena.sizes)
    model.complete([[i % 250, i // 250] for i in range(60)], 1)
    assert stage.cache.rows["pages"] == 64
    assert begun + list(reply) == first
    assert recorded.items() <= stage.steps._recordings.items() and stage.steps.arena.sizes == scratch
    assert empty < device.memory_used <= before + model.plan.device_bytes[0] - sum(scratch)


def test_the_default_context_is_the_trained_one_or_the_most_that_fits(tmp_path):
    path = Tiny().gguf(tmp_path / "m", {"llama.context_length": 131072})
    whole = cw.llm.plan(path)
    assert (whole.context, whole.host_bytes) == (131072, 0)
    shorter = cw.llm.plan(path, memory=whole.device_bytes[0] - 1)
    assert (shorter.context, shorter.host_bytes) == (131072 - 256, 0)
    assert "the context is 130816 tokens and not 131072" in str(shorter)


def test_a_refusal_comes_before_any_upload_and_says_what_would_fit(tmp_path, hosting, monkeypatch):
    path = Tiny().gguf(tmp_path / "m", {"llama.context_length": 131072})
    monkeypatch.setattr("cera_wgpu.io.entry.Entry.upload", None)
    with pytest.raises(cw.LimitError, match=r"needs \d+\.\d\d MiB of .* may take 8\.00 MiB") as refusal:
        cw.llm.load(path, context=131072, memory="8MiB")
    context, memory = re.search(
        r'fits with context=(\d+) or with memory="(\w+)"', str(refusal.value)
    ).groups()
    assert cw.llm.plan(path, context=int(context), memory="8MiB").device_bytes[0] <= 8 << 20
    assert cw.llm.plan(path, context=131072, memory=memory).context == 131072


def test_memory_that_another_program_took(tmp_path, device, monkeypatch):
    path, create = Tiny().gguf(tmp_path / "m"), Stream._create
    gc.collect()
    before = device.memory_used

    def short(stream, size, usage, on_host):
        if size > 100_000:  # after most of the weights
            raise cw.LimitError("the device is out of memory")
        return create(stream, size, usage, on_host)

    with monkeypatch.context() as patch, pytest.raises(cw.LimitError, match="another program"):
        patch.setattr(Stream, "_create", short)
        cw.llm.load(path)
    assert device.memory_used == before
    assert len(cw.llm.load(path, precision="exact").generate(IDS[:3], 2)) == 2


def test_a_closed_model_raises(tmp_path):
    with cw.llm.load(Tiny().gguf(tmp_path / "m"), precision="exact") as model:
        running, waiting = model.stream(IDS[:3], 20), model.stream(IDS[:3], 20)
        next(running)
    model.close()
    uses = (
        lambda: list(running),
        lambda: list(waiting),
        lambda: model.logits([1]),
        lambda: model.tokenize("a"),
    )
    for use in (*uses, lambda: model.generate([1]), lambda: model.save(tmp_path / "saved"), model.tune):
        with pytest.raises(cw.Error, match="this model is closed"):
            use()


def test_an_embedding_model_is_planned_placed_and_closed(tmp_path, device, hosting):
    path, texts = tiny_bert.folder(tmp_path), [[2, 5, 8, 3], [2, 7, 3]]
    whole = cw.llm.load(path, precision="exact")
    with pytest.raises(cw.LimitError, match="may take 1 bytes") as refusal:
        cw.llm.plan(path, memory=1)
    memory = re.search(r"needs (.+?B)", str(refusal.value))[1]
    gc.collect()
    before = device.memory_used
    with cw.llm.load(path, precision="exact", memory=parsed(memory) + 20000) as model:
        assert model.plan.host_bytes > 0 and device.memory_used - before < model.plan.device_bytes[0]
        assert model.embed(texts).tolist() == whole.embed(texts).tolist()
    assert device.memory_used == before
    with pytest.raises(cw.Error, match="this model is closed"):
        model.embed(texts)


def test_room_is_left_for_the_cache_of_a_loaded_model(tmp_path, device, exact_sizes, monkeypatch):
    path = Tiny().gguf(tmp_path / "m", {"llama.context_length": 131072})
    make_room()
    free = cw.llm.plan(path, context=32768).device_bytes[0] * 4 // 3
    monkeypatch.setattr(device, "memory", lambda: Memory(free=free))
    alone = cw.llm.plan(path).context
    with cw.llm.load(path):
        assert 8192 < cw.llm.plan(path).context < alone < 131072


def test_inspect_uploads_nothing(tmp_path, capsys, monkeypatch):
    path = Tiny().gguf(tmp_path / "m", {"llama.context_length": 131072})
    monkeypatch.setattr("cera_wgpu.io.entry.Entry.upload", None)
    assert main(["inspect", str(path), "--memory", "24MiB", "--adapter", "0", "--adapter", "0"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert re.match(
        r"Architecture llama Formats F\d\d .* Trained context 131072 tokens Tool form none", shown
    )
    assert shown.count(" layers ") == 2 and re.search(r"Context \d+ tokens", shown)
    assert main(["info", "--adapter", "0", "--adapter", "0"]) == 1
    assert "give --adapter once" in capsys.readouterr().err
