"""examples/hub_whisper.py, against transformers."""

import runpy
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import resample

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def whisper():
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "hub_whisper.py")))
    example.samples = example.read_wav(EXAMPLES / "data/speech.wav")
    return example


def test_it_chooses_the_tokens_that_transformers_does(whisper):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(whisper.MODEL)
    features = processor(whisper.samples, sampling_rate=16000, return_tensors="pt").input_features
    np.testing.assert_allclose(whisper.log_mel(whisper.samples), features[0], atol=1e-3)
    model = WhisperForConditionalGeneration.from_pretrained(whisper.MODEL)
    expected = model.generate(features, task="transcribe", return_dict_in_generate=True).sequences[0].tolist()
    assert whisper.transcribe(whisper.samples) == expected
    assert whisper.text_of(expected) == processor.decode(expected, skip_special_tokens=True).strip()
    assert "Boston" in whisper.text_of(expected)
    assert whisper.text_of(processor.tokenizer.encode("Grüße,\n世界")) == "Grüße,\n世界"


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_it_reads_other_rates_widths_and_channels(whisper, width, tmp_path):
    words = (resample(whisper.samples, 3 * len(whisper.samples)).repeat(2) * 2**31).astype("<i4")
    with wave.open(str(path := tmp_path / "stereo.wav"), "wb") as file:
        file.setparams((2, width, 48000, 0, "NONE", ""))
        file.writeframes((words.view("u1").reshape(-1, 4)[:, -width:] ^ (128 * (width == 1))).tobytes())
    np.testing.assert_allclose(whisper.read_wav(path), whisper.samples, atol=2 / 128 if width == 1 else 1e-4)
