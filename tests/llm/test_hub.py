"""Repositories, with a folder standing in for the hub."""

import huggingface_hub
import pytest
from tiny import IDS, Tiny, assert_logits

import cera_wgpu as cw
from cera_wgpu.llm.loading.sources import locate

MANY = [
    "README.md",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-Q6_K.gguf",
    "m-UD-Q6_K.gguf",
    "m.q4_0.gguf",
    "mmproj-m-F16.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


class Hub:
    def __init__(self, folder):
        self.folder, self.downloads = folder, []

    def fill(self, names):
        for name in names:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).touch()

    def list_repo_files(self, repository):
        assert repository == "owner/model"
        return [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*.*")]

    def hf_hub_download(self, repository, file):
        self.downloads.append(file)
        return str(self.folder / file)

    def snapshot_download(self, repository, allow_patterns, local_files_only):
        assert local_files_only
        return str(self.folder)


def unreachable(*arguments, **options):
    raise ConnectionError("no route\nto host")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in "list_repo_files", "hf_hub_download", "snapshot_download":
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


@pytest.mark.parametrize(
    ("tag", "downloads"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("Q4_0", ["m.q4_0.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("UD-Q6_K", ["m-UD-Q6_K.gguf"]),
        ("m-Q6_K.gguf", ["m-Q6_K.gguf"]),
        ("Q8_0", MANY[-2:]),
    ],
)
def test_a_tag_downloads_only_its_files(hub, tag, downloads):
    hub.fill(MANY)
    assert locate(f"owner/model:{tag}") == hub.folder / downloads[0]
    assert hub.downloads == downloads


@pytest.mark.parametrize(
    ("tag", "named"),
    [(":Q4_XS", "no GGUF models tagged 'Q4_XS'.*m-Q4_K_M"), (":Q6_K", "2 GGUF.*m-UD-Q6_K"), ("", "8 GGUF")],
)
def test_an_unclear_tag_lists_the_choices(hub, tag, named):
    hub.fill(MANY)
    with pytest.raises(cw.FormatError, match=named):
        cw.llm.load(f"owner/model{tag}")
    assert not hub.downloads


def test_loading(hub):
    Tiny().gguf(hub.folder / "m-F32.gguf", split_max_tensors=12)
    Tiny().folder(hub.folder, shards=2)
    hub.fill(["pytorch_model.bin", "consolidated.safetensors"])
    for source in "owner/model:F32", "owner/model":
        assert_logits(cw.llm.load(source, precision="exact").logits(IDS), Tiny().logits(IDS))
    assert not {"pytorch_model.bin", "consolidated.safetensors"} & set(hub.downloads)


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    Tiny("mamba").folder(hub.folder)
    with pytest.raises(cw.FormatError, match="mamba"):
        cw.llm.load("owner/model")
    assert set(hub.downloads) == {"config.json"}


def test_without_a_network_the_cache_serves(hub, monkeypatch):
    hub.fill(MANY)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(cw.Error, match=r"cannot download 'm-Q4_K_M.gguf'.*no route to host"):
        locate("owner/model:Q4_K_M")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    assert locate("owner/model:Q4_K_M") == hub.folder / "m-Q4_K_M.gguf"
    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    with pytest.raises(cw.Error, match=r"owner/model is no local path.*no route to host"):
        locate("owner/model")


@pytest.mark.parametrize("source", ["models/absent.gguf", "./a/b", "absent", "a/b/c", "", None, b"a/b"])
def test_what_is_no_repository_never_reaches_the_hub(hub, source):
    with pytest.raises(cw.FormatError, match=r"no such file|source is a path"):
        cw.llm.load(source)
