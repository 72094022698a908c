"""The settings that llama.cpp ignores. Before saving, each is written in a form that it reads, or refused."""

from dataclasses import replace
from math import isclose
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType

from cera_wgpu.errors import FormatError
from cera_wgpu.io.entry import Entry
from cera_wgpu.llm.checkpoint import entries, yarn
from cera_wgpu.llm.checkpoint.config import EPSILON, Checkpoint, Config, optional_number, optional_size
from cera_wgpu.llm.checkpoint.pooling import CLASSIFIER
from cera_wgpu.llm.checkpoint.settings import Settings

PATTERN = "attention.sliding_window_pattern"
PERIODS = {"gemma3": 6, "gpt-oss": 2}  # the families with a window on all layers but each nth
WITH_DIVISORS = ("llama", "granite", "granitemoe")  # for which llama.cpp reads rope_freqs.weight
GROUPED = (
    "deepseek2",
    "glm4moe",
    "nemotron_h_moe",
)  # with DeepSeek-V3's router, all of whose settings it reads
WITH_PATTERN = ("gemma4", "lfm3", "muse-glimmer")  # for which it reads a list of the window layers

Changes = dict[str, Any]  # new values of settings. None removes one.


def for_llama_cpp(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a checkpoint with the same logits, which llama.cpp also gives for it."""
    architecture, tensors = checkpoint.architecture, dict(checkpoint.tensors)
    settings = checkpoint.metadata.under(architecture)
    if not settings.flag("prompts.pooled", True) and any(settings.list_of("prompts.texts", str, default=[])):
        raise _ignored(settings, "prompts.pooled", "that pooling leaves out the prompt")
    if architecture == "bert":
        return _encoder(checkpoint)
    config = checkpoint.config()
    unnormalized = optional_size(settings, "expert_count") and not settings.flag("expert_weights_norm", True)
    if unnormalized and architecture not in GROUPED:
        raise _ignored(settings, "expert_weights_norm", "norm_topk_prob: false")
    changes = _windows(config, architecture) | _yarn(config, architecture, tensors)
    if architecture == "gemma3":
        changes |= _gemma3_scale(config, tensors)
    if architecture == "gemma4":
        _check_shared_layers(config)
    if architecture == "deepseek2":
        changes |= _deepseek(config, tensors)
    if architecture == "muse-glimmer" and "token_embd.weight" in tensors:
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if lack := _lacking(config, architecture, tensors):
        raise settings.error(f"this model cannot be saved, because llama.cpp does not load {lack}")
    values = {
        **checkpoint.metadata.values,
        **{settings.prefix + key: value for key, value in changes.items()},
    }
    if architecture == "granitemoe" and not settings.flag("rope.scaling.finetuned", True):
        # llama.cpp's "granite" has experts too, and only it can do without RoPE.
        values = {key.replace("granitemoe.", "granite.", 1): value for key, value in values.items()}
        values["general.architecture"] = "granite"
    values = {key: value for key, value in values.items() if value is not None}
    return Checkpoint(replace(checkpoint.metadata, values=values), tensors)


def _encoder(checkpoint: Checkpoint) -> Checkpoint:
    settings, tokenizer = checkpoint.metadata.under("bert"), checkpoint.metadata.under("tokenizer.ggml")
    if settings.get("hidden_activation") == "relu":
        raise _ignored(settings, "hidden_activation", "an activation other than GELU")
    if tokenizer.get("model") == "bert" and f"{CLASSIFIER}.weight" in checkpoint.tensors:
        raise _ignored(tokenizer, "token_type_count", "the token type that marks the document")
    if tokenizer.get("model") == "t5" and tokenizer.get("normalizer.lowercase"):
        raise _ignored(tokenizer, "normalizer.lowercase", "do_lower_case")
    values = dict(checkpoint.metadata.values)
    if table := tokenizer.list_of("precompiled_charsmap", int, default=[]):  # it must have the type of bytes
        values["tokenizer.ggml.precompiled_charsmap"] = np.array(table).astype(np.uint8)
    return replace(checkpoint, metadata=replace(checkpoint.metadata, values=values))


def _ignored(settings: Settings, key: str, feature: str) -> FormatError:
    return settings.error(
        f"this model cannot be saved, because llama.cpp would ignore {feature} and give other results "
        f"({settings.prefix}{key} is {settings.get(key)!r:.200})"
    )


def _windows(config: Config, architecture: str) -> Changes:
    """Older builds read a pattern of windows only as a period, and not as a list."""
    if not config.window() or architecture in WITH_PATTERN:
        return {}
    if architecture not in PERIODS:
        raise _ignored(config.settings, "attention.sliding_window", "the sliding window")
    if type(config.settings.get(PATTERN)) is not list:
        return {}
    slides = [config.slides(layer, PERIODS[architecture]) for layer in range(config.layers)]
    for period in PERIODS[architecture], [*slides, False].index(False) + 1:
        if slides == [(layer + 1) % period != 0 for layer in range(config.layers)]:
            return {PATTERN: None if period == PERIODS[architecture] else period}
    raise _ignored(config.settings, PATTERN, "an irregular pattern of windows (layer_types)")


def _yarn(config: Config, architecture: str, tensors: dict[str, Entry]) -> Changes:
    """llama.cpp's YaRN always has the usual betas, a rounded ramp, and the usual magnitude."""
    settings, scaling = config.settings, config.settings.under("rope.scaling")
    if scaling.get("type") != "yarn":
        return {}
    factor, base = optional_number(scaling, "factor") or 1.0, settings.number("rope.freq_base", 1e4)
    magnitude = scaling.number("attn_factor", 1.0) * yarn.magnitude(settings, factor)
    extra = magnitude / yarn.usual_magnitude(factor)
    if architecture.startswith("gemma") and not isclose(extra, 1, rel_tol=1e-6):
        raise _ignored(scaling, "attn_factor", "that YaRN's attention_factor leaves the window layers alone")
    changes: Changes = {}
    if scaling.get("yarn_attn_factor") is not None:
        if settings.get(yarn.LOG_MULTIPLIER):
            raise _ignored(scaling, "yarn_attn_factor", "YaRN's attention_factor")
        changes = {"rope.scaling.yarn_attn_factor": None, "rope.scaling.attn_factor": extra}

    # llama.cpp rounds the ramp of every gpt-oss, and no file can tell it not to.
    rounded = ("yarn_truncate",) if architecture == "gpt-oss" else ()
    own = [key for key in ("yarn_beta_fast", "yarn_beta_slow", "yarn_truncate") if key not in rounded]
    if architecture == "mistral3":  # whose betas it reads
        own = ["yarn_truncate"]
    size = min(settings.size("rope.dimension_count", config.head_size), 1 << 16)

    def ramp_without(*keys: str) -> Any:
        values = {**settings.values, **{scaling.prefix + key: None for key in (*keys, *rounded)}}
        return yarn.ramp(replace(settings, values=values), size, base, truncate=True)

    if np.array_equal(slowed := ramp_without(), ramp_without(*own)):
        return changes
    if architecture not in WITH_DIVISORS or any(name.startswith("rope_") for name in tensors):
        key = next(
            key for i, key in enumerate(own) if not np.array_equal(slowed, ramp_without(*own[: i + 1]))
        )
        raise _ignored(scaling, key, f"YaRN's {key.removeprefix('yarn_')}")
    tensors["rope_freqs.weight"] = entries.from_values(1 / (1 - slowed + slowed / factor))
    changes |= {f"rope.scaling.{key}": None for key in (*own, "type", "factor", "original_context_length")}
    return changes | {"rope.scaling.attn_factor": magnitude, "context_length": config.context}


def gemma3_usual_scale(config: Config) -> float:
    """Returns the scale of attention scores that llama.cpp assumes. The 27B model has 62 layers."""
    return float((config.width // config.heads if config.layers == 62 else config.head_size) ** -0.5)


def _gemma3_scale(config: Config, tensors: dict[str, Entry]) -> Changes:
    """Another scale goes into the weights of Q's norm."""
    usual = gemma3_usual_scale(config)
    ratio = (optional_number(config.settings, "attention.scale") or usual) / usual
    if not isclose(ratio, 1, rel_tol=1e-6):
        for name in [name for name in tensors if name.endswith(".attn_q_norm.weight")]:
            if tensors[name].format not in entries.FLOATS:
                raise _ignored(config.settings, "attention.scale", "query_pre_attn_scalar")
            tensors[name] = entries.mapped(tensors[name], lambda values: values * ratio)
    return {"attention.scale": None}


def _check_shared_layers(config: Config) -> None:
    """llama.cpp takes the last two layers with their own keys to be one with a window and one without."""
    own = config.layers - optional_size(config.settings, "attention.shared_kv_layers")
    if own < config.layers and (own < 2 or not config.slides(own - 2, 6) or config.slides(own - 1, 6)):
        raise _ignored(config.settings, "attention.shared_kv_layers", "which layers share their keys")


def _deepseek(config: Config, tensors: dict[str, Entry]) -> Changes:
    """llama.cpp scales whole scores by RoPE's magnitude, and gives every norm the model's epsilon."""
    settings, scaling = config.settings, config.settings.under("rope.scaling")
    if config.eps > 1.01e-5:
        raise _ignored(settings, EPSILON, "that the norms of the latents have an epsilon of 1e-6")
    if (optional_number(scaling, "factor") or 1) != 1 and not settings.get(yarn.LOG_MULTIPLIER):
        raise _ignored(scaling, "factor", "that without mscale_all_dim only RoPE is scaled")
    if not isclose(scaling.number("attn_factor", 1.0), 1, rel_tol=1e-6):
        raise _ignored(scaling, "attn_factor", "that YaRN's mscale differs from mscale_all_dim")
    biased = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    named = settings.get("expert_gating_func")
    return {"expert_gating_func": int(ExpertGatingFuncType.SIGMOID)} if biased and not named else {}


def _lacking(config: Config, architecture: str, tensors: dict[str, Entry]) -> str:
    """Returns the variant of an architecture that this is, if llama.cpp does not have it."""

    def has(ending: str) -> bool:
        return any(name.endswith(ending) for name in tensors)

    if architecture == "granitehybrid" and config.settings.get("ssm.inner_size") != 2 * config.width:
        return "a Granite whose mamba_expand is not 2"
    if architecture == "nemotron_h_moe" and has(".ffn_up.weight"):
        return "a Nemotron with both dense MLPs and experts"
    if architecture == "lfm3":
        attending = {config.slides(i, 1) for i in range(config.layers) if f"blk.{i}.attn_q.weight" in tensors}
        if attending != {False, True} or not has(".attn_gate.weight"):
            return "an LFM3 without use_attention_gate, or without both kinds of attention"
    return ""
