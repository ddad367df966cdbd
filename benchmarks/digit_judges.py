"""Two judges that say which digit a clip of speech holds. Neither has seen a clip that a model generated."""

from collections.abc import Sequence

import numpy as np
import scipy.fft
import scipy.signal
import soxr
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SAMPLE_RATE = 8000  # Of all clips here.

WINDOW = 256  # 32 ms.
HOP = 80  # 10 ms.
MEL_BANDS = 26
CEPSTRA = 13
SEGMENTS = 8
SILENCE_DECIBELS = 30  # Frames at either end that are this far below the loudest are dropped.

WHISPER = "openai/whisper-tiny"
WHISPER_SAMPLE_RATE = 16000
WHISPER_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Classifier:
    """A support vector machine on mel-frequency cepstral coefficients (MFCCs)."""

    def __init__(self, clips: Sequence[np.ndarray], digits: Sequence[int]) -> None:
        self._pipeline = make_pipeline(StandardScaler(), SVC(C=10))
        self._pipeline.fit([_features(clip) for clip in clips], digits)

    def __call__(self, clips: Sequence[np.ndarray]) -> list[int]:
        return self._pipeline.predict([_features(clip) for clip in clips]).tolist()


def _mel_filters() -> np.ndarray:
    highest_mel = 2595 * np.log10(1 + SAMPLE_RATE / 2 / 700)
    corners = 700 * (10 ** (np.linspace(0, highest_mel, MEL_BANDS + 2) / 2595) - 1)
    frequencies = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    return np.array([np.interp(frequencies, corners[band : band + 3], [0, 1, 0]) for band in range(MEL_BANDS)])


def _features(clip: np.ndarray) -> np.ndarray:
    """The mean of each coefficient in each of a few equal parts of the clip, and its deviation over the whole."""
    padded = np.pad(clip, (0, max(0, WINDOW - len(clip))))
    _, _, spectrum = scipy.signal.stft(padded, nperseg=WINDOW, noverlap=WINDOW - HOP)
    power = (_mel_filters() @ np.abs(spectrum) ** 2).T + 1e-12  # [frames, bands]
    loudness = 10 * np.log10(power.sum(axis=1))
    audible = np.flatnonzero(loudness > loudness.max() - SILENCE_DECIBELS)
    power = power[audible[0] : audible[-1] + 1]

    cepstra = scipy.fft.dct(np.log(power / power.max()), norm="ortho")[:, :CEPSTRA]
    stretched = np.repeat(cepstra, SEGMENTS, axis=0)  # Its length is then divisible by the number of parts.
    means = stretched.reshape(SEGMENTS, -1, CEPSTRA).mean(axis=1)
    return np.concatenate([means.ravel(), cepstra.std(axis=0)])


class Whisper:
    """Chooses the word to which whisper-tiny gives the highest probability as the start of its transcript.

    A word's probability is the sum over its spellings, as in " seven", " Seven" and " 7". Each is one token.
    """

    def __init__(self) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self._processor = WhisperProcessor.from_pretrained(WHISPER)
        self._model = WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
        tokenizer = self._processor.tokenizer
        self._start = tokenizer.convert_tokens_to_ids(WHISPER_START)
        self._spellings = []
        for digit, word in enumerate(WORDS):
            texts = (f" {word}", f" {word.capitalize()}", f" {digit}")
            encoded = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            self._spellings.append([ids[0] for ids in encoded if len(ids) == 1])

    def __call__(self, clips: Sequence[np.ndarray]) -> list[int]:
        return [self._choose(clip) for clip in clips]

    def _choose(self, clip: np.ndarray) -> int:
        import torch

        resampled = soxr.resample(clip, SAMPLE_RATE, WHISPER_SAMPLE_RATE)
        inputs = self._processor(resampled, sampling_rate=WHISPER_SAMPLE_RATE, return_tensors="pt")
        with torch.no_grad():
            logits = self._model(inputs.input_features, decoder_input_ids=torch.tensor([self._start])).logits[0, -1]
        return int(torch.stack([logits[ids].logsumexp(0) for ids in self._spellings]).argmax())
