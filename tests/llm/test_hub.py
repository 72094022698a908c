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
        ("Q6_K", ["m-Q6_K.gguf"]),
    ],
)
def test_a_tag_downloads_only_its_files(hub, tag, downloads):
    hub.fill(MANY)
    assert locate(f"owner/model:{tag}") == hub.folder / downloads[0]
    assert hub.downloads == downloads


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("hf.co/owner/model:Q6_K", "m-Q6_K.gguf"),
        ("hf.co/owner/model:latest", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model/", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model/tree/main/Q8_0", MANY[-2]),
        ("https://huggingface.co/owner/model/blob/main/m-UD-Q6_K.gguf", "m-UD-Q6_K.gguf"),
        ("https://huggingface.co/owner/model/resolve/main/m%2DF16.gguf?download=true", "m-F16.gguf"),
    ],
)
def test_a_source_can_be_the_hubs_address(hub, source, file):
    hub.fill(MANY)
    assert locate(source) == hub.folder / file


def test_a_source_that_is_nearly_right(hub):
    hub.fill(MANY)
    with pytest.raises(cw.FormatError, match="main branch"):
        locate("hf.co/owner/model/blob/v2/m-F16.gguf")
    with pytest.raises(cw.FormatError, match=r"did you mean Q4_K_M\?"):
        locate("owner/model:q4km")


SPLIT = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
BESIDE = ["mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "m-mmproj-Q8_0.gguf", "imatrix.gguf", "._m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("files", "tag", "downloads"),
    [
        (MANY, "", ["m-Q4_K_M.gguf"]),
        (["m-F16.gguf", "m-Q8_0.gguf"], "", ["m-Q8_0.gguf"]),
        (["m-Q5_0.gguf", "m-Q6_K.gguf", *BESIDE], "", ["m-Q5_0.gguf"]),
        (["imatrix_m.gguf", "lora/adapter.safetensors", "m-Q2_K.gguf"], "", ["m-Q2_K.gguf"]),
        (["m-Q8_0.gguf", *SPLIT], ":Q8_0", ["m-Q8_0.gguf"]),
        (["m-Q8_0.gguf", *SPLIT], f":{SPLIT[0]}", SPLIT),
        (["m-F16.gguf", "m-Q8_0-imat.gguf"], ":Q8_0", ["m-Q8_0-imat.gguf"]),
        (["model-long-Q8_0.gguf", *BESIDE], ":q8_0", ["model-long-Q8_0.gguf"]),
        (["m_q8_0.gguf", "m_q4_0.gguf"], ":Q8_0", ["m_q8_0.gguf"]),
        (["m-imatrix-Q8_0.gguf", "m-imatrix-Q4_0.gguf"], ":Q8_0", ["m-imatrix-Q8_0.gguf"]),
    ],
)
def test_one_copy_of_one_model_is_downloaded(hub, files, tag, downloads):
    hub.fill(files)
    assert locate(f"owner/model{tag}") == hub.folder / downloads[0]
    assert hub.downloads == downloads


@pytest.mark.parametrize("tag", ["Q4_XS", "Q4_K", "Q4"])
def test_an_unknown_tag_lists_the_choices(hub, tag):
    hub.fill(MANY)
    with pytest.raises(cw.FormatError, match=f"no GGUF models tagged '{tag}'.*m-Q4_K_M"):
        cw.llm.load(f"owner/model:{tag}")
    assert not hub.downloads


def test_a_local_folder_must_hold_one_model(hub):
    hub.fill(["m.gguf", "._m.gguf", "._model.safetensors", "mmproj.gguf"])
    assert locate(hub.folder) == hub.folder / "m.gguf"
    hub.fill(["other-Q8_0.gguf"])
    with pytest.raises(cw.FormatError, match="2 GGUF models"):
        locate(hub.folder)


def test_the_home_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    assert Tiny().gguf(tmp_path / "m.gguf") == locate("~/m.gguf")
    assert "token_embd.weight" in cw.load_gguf("~/m.gguf")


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


@pytest.mark.parametrize(
    "source",
    [
        "models/absent.gguf",
        "models/absent.GGUF",
        "m/a.safetensors",
        "./a/b",
        "absent",
        "a/b/c",
        "",
        None,
        b"a/b",
    ],
)
def test_what_is_no_repository_never_reaches_the_hub(hub, source):
    with pytest.raises(cw.FormatError, match=r"no such file|source is a path"):
        cw.llm.load(source)
