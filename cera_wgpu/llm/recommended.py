"""The sampling settings that a model's files recommend."""

import logging

from cera_wgpu.errors import FormatError
from cera_wgpu.llm.checkpoint.folder import Folder
from cera_wgpu.llm.generation.sampling import Sampling
from cera_wgpu.llm.loading.files import ModelFiles

# Each option, which has the same name in generation_config.json, with its key in a GGUF file.
GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def recommended_sampling(files: ModelFiles) -> dict[str, float]:
    """Returns options by name. A value that no call could take is left out, with a warning."""
    if isinstance(files.place, Folder):
        settings = files.place.settings("generation_config.json")
        given = {name: settings.get(name) for name in GGUF_KEYS}
        if (samples := settings.get("do_sample")) is False or (samples and given["temperature"] is None):
            given["temperature"] = 1.0 if samples else 0.0
    else:
        settings = files.checkpoint.metadata
        given = {name: settings.get(key) for name, key in GGUF_KEYS.items()}
    if given["top_k"] == -1:  # llama.cpp's and vLLM's way to turn it off
        given["top_k"] = 0
    recommended = {}
    for name, value in given.items():
        if value is not None:
            try:
                Sampling(**{name: value})
                recommended[name] = value
            except FormatError as error:
                logging.getLogger("cera_wgpu").warning(
                    "%s: a setting is left out: %s", settings.origin, error
                )
    return recommended
