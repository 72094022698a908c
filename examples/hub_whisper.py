"""Transcribes speech with OpenAI's Whisper, from the spectrogram to the choice of each token on the GPU.

python examples/hub_whisper.py [WAV]

The file holds integer PCM. It is cut into pieces of 30 seconds, and the language of each is detected.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import cera_wgpu as cw
from cera_wgpu import nn

MODEL = "openai/whisper-tiny"
config, generation, audio, vocabulary = (
    json.loads(Path(hf_hub_download(MODEL, f"{name}.json")).read_text("utf-8"))
    for name in ("config", "generation_config", "preprocessor_config", "vocab")
)
stored = cw.load_safetensors(hf_hub_download(MODEL, "model.safetensors"))
weights = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
HEADS, WIDTH = config["decoder_attention_heads"], config["d_model"]


def read_wav(path):
    """Returns the samples as one channel at the model's rate, between -1 and 1."""
    with wave.open(str(path)) as file:
        channels, width, rate, count = file.getparams()[:4]
        data = np.frombuffer(file.readframes(count), np.uint8).reshape(-1, channels, width)
    words = np.pad(data ^ (128 * (width == 1)), ((0, 0), (0, 0), (4 - width, 0)))  # only 8 bits are unsigned
    samples = words.view("<i4").mean((1, 2)) / 2**31
    count = len(samples) * audio["sampling_rate"] // rate
    if count and rate != audio["sampling_rate"]:
        samples = np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)
    return samples[:count]


def log_mel(samples):
    """Returns (mels, frames). The Fourier transform of each frame is a convolution with windowed waves."""
    size = audio["n_fft"]
    time, step = cw.arange(size), 2 * cw.pi / size
    angles = cw.arange(size // 2 + 1)[:, None] * time % size * step
    waves = cw.concat([cw.cos(angles), cw.sin(angles)]) * (0.5 - 0.5 * cw.cos(time * step))
    padded = cw.pad(cw.pad(samples, (0, audio["n_samples"] - len(samples))), size // 2, "reflect")
    real, imaginary = cw.split(cw.conv1d(padded[None], waves[:, None], stride=audio["hop_length"]), 2)
    mel = cw.log10((audio["mel_filters"] @ (real**2 + imaginary**2)[:, :-1]).clip(1e-10))
    return (cw.maximum(mel, mel.max() - 8) + 4) / 4


def parameters(name):
    return weights[f"{name}.weight"], weights.get(f"{name}.bias")


def norm(x, name):
    return nn.layer_norm(x, *parameters(name))


def linear(x, name, residual=None):
    return cw.linear(x, *parameters(name), residual=residual)


def heads(x, name):
    return linear(x, name).reshape(len(x), HEADS, -1).swapaxes(0, 1)


def keys_and_values(x, name):
    return heads(x, f"{name}.k_proj"), heads(x, f"{name}.v_proj")


def attend(x, name, memory=None):
    """Adds to x its attention to the keys and values in `memory`, or to its own."""
    y = norm(x, f"{name}_layer_norm")
    y = nn.scaled_dot_product_attention(heads(y, f"{name}.q_proj"), *(memory or keys_and_values(y, name)))
    return linear(y.swapaxes(0, 1).reshape(x.shape), f"{name}.out_proj", residual=x)


def feed_forward(x, layer):
    hidden = nn.gelu(linear(norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1"))
    return linear(hidden, f"{layer}.fc2", residual=x)


def encode(mel):
    """Returns the keys and values that each layer of the decoder attends to."""
    x = nn.gelu(cw.conv1d(mel, *parameters("encoder.conv1"), padding=1))
    x = nn.gelu(cw.conv1d(x, *parameters("encoder.conv2"), stride=2, padding=1))
    x = x.T + weights["encoder.embed_positions.weight"]
    for i in range(config["encoder_layers"]):
        x = feed_forward(attend(x, f"encoder.layers.{i}.self_attn"), f"encoder.layers.{i}")
    x = norm(x, "encoder.layer_norm")
    return [keys_and_values(x, f"decoder.layers.{i}.encoder_attn") for i in range(config["decoder_layers"])]


@cw.compile
def step(ids, positions, allowed, memories, cache):
    """Adds the ids to the cache, and returns the likeliest of the tokens that are allowed to follow."""
    embedding = weights["decoder.embed_tokens.weight"]
    x = cw.take(embedding, ids) + cw.take(weights["decoder.embed_positions.weight"], positions)
    for i, memory in enumerate(memories):
        layer = f"decoder.layers.{i}"
        y = norm(x, f"{layer}.self_attn_layer_norm")
        q, k, v = (linear(y, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        x = linear(nn.attention(cache, q, k, v, layer=i), f"{layer}.self_attn.out_proj", residual=x)
        x = feed_forward(attend(x, f"{layer}.encoder_attn", memory), layer)
    cache.advance(len(ids))
    return cw.where(allowed, norm(x[-1], "decoder.layer_norm") @ embedding.T, -cw.inf).argmax()


def among(ids):
    return cw.array(np.isin(np.arange(config["vocab_size"]), list(ids)))


LANGUAGES, WORDS = among(generation["lang_to_id"].values()), ~among(generation["suppress_tokens"])
FIRST_WORDS = WORDS & ~among(generation["begin_suppress_tokens"])


def transcribe(samples):
    """Returns the greedy tokens for up to 30 seconds, with the four that set the task."""
    memories = encode(log_mel(samples))
    cache = nn.KVCache(HEADS, WIDTH // HEADS, generation["max_length"], layers=len(memories))
    tokens = [generation["decoder_start_token_id"]]

    def choose(allowed):
        positions = np.arange(cache.length, len(tokens))
        tokens.append(step(np.array(tokens)[positions], positions, allowed, memories, cache).item())

    choose(LANGUAGES)
    tokens += generation["task_to_id"]["transcribe"], generation["no_timestamps_token_id"]
    choose(FIRST_WORDS)
    while tokens[-1] != generation["eos_token_id"] and len(tokens) < generation["max_length"]:
        choose(WORDS)
    return tokens


def text_of(tokens):
    """The vocabulary spells a byte that is not printable as a character from U+0100 on."""
    unprintable = dict(enumerate([*range(33), *range(127, 161), 173], 256))
    pieces = {token: piece for piece, token in vocabulary.items()}
    spelled = "".join(pieces[token] for token in tokens if token < generation["eos_token_id"])
    return spelled.translate(unprintable).encode("latin-1").decode(errors="replace").strip()


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent / "data/speech.wav"
    try:
        samples = read_wav(path)
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"cannot read {path} as a WAV file of integer PCM: {error}")
    for start in range(0, len(samples), audio["n_samples"]):
        print(text_of(transcribe(samples[start : start + audio["n_samples"]])))
