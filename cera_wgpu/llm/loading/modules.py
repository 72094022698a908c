"""What sentence-transformers keeps beside a model, as GGUF's settings."""

from typing import Any

from gguf import PoolingType

from cera_wgpu.errors import FormatError
from cera_wgpu.io.text import json_object
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.checkpoint.settings import Settings

POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
CHAINS = (), ("Pooling",), ("Pooling", "Normalize"), ("LogitScore",)  # that can follow the Transformer


def modules_of(folder: Folder) -> dict[str, Settings]:
    """Returns the settings of the modules after the network, by their kinds."""
    if "modules.json" not in folder.files:
        return {}
    origin = f"{folder.name}/modules.json"
    listed = Settings(json_object(b'{"modules":%b}' % folder.text("modules.json").encode(), origin), origin)
    modules = [Settings(module, origin) for module in listed.list_of("modules", dict)]
    kinds = [module.text("type").rpartition(".")[2] for module in modules]
    if kinds[:1] != ["Transformer"] or tuple(kinds[1:]) not in CHAINS:
        raise FormatError(
            f"{origin}: only Transformer, Pooling, Normalize and LogitScore are supported, got {kinds!r:.200}"
        )
    files = {kind: f"{module.text('path')}/config.json" for kind, module in zip(kinds[1:], modules[1:])}
    for kind in files.keys() - {"Normalize"}:
        folder.path(files[kind])
    return {kind: folder.settings(file) for kind, file in files.items()}


def pooling_settings(folder: Folder, modules: dict[str, Settings]) -> dict[str, Any]:
    """Returns an embedding model's pooling, normalization and prompts. The default is the plain mean."""
    folder.settings("config_sentence_transformers.json").expect(
        "truncate_dim", None, "cutting the vectors short"
    )
    values = {"pooling_type": int(PoolingType.MEAN), "normalize_embeddings": "Normalize" in modules}
    if settings := modules.get("Pooling"):
        modes = [
            key.removeprefix("pooling_mode_")
            for key, on in settings.values.items()
            if key.startswith("pooling_mode_") and on
        ]
        modes = [settings.text("pooling_mode")] if settings.get("pooling_mode") else modes
        if len(modes) != 1 or modes[0] not in POOLINGS:
            raise settings.error(
                f"only pooling by the mean, the first or the last token is supported, got {modes!r:.200}"
            )
        values["pooling_type"] = int(POOLINGS[modes[0]])
        values |= {} if settings.flag("include_prompt", True) else {"prompts.pooled": False}
    return values | prompt_settings(folder)


def prompt_settings(folder: Folder) -> dict[str, Any]:
    options = folder.settings("config_sentence_transformers.json")
    prompts = options.section("prompts")
    values = {
        "prompts.names": prompts.names(),
        "prompts.texts": [prompts.text(name, "") for name in prompts.names()],
        "prompts.default": options.text("default_prompt_name", ""),
    }
    return {key: value for key, value in values.items() if value}


def longest_text(folder: Folder, trained: int) -> int:
    """Returns the most tokens of a text. Tokenizers that have no limit state a huge one."""
    limit = folder.settings("tokenizer_config.json").get("model_max_length")
    usual = limit if type(limit) is int and 0 < limit < trained else trained
    return folder.settings("sentence_bert_config.json").size("max_seq_length", usual)
