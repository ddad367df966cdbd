"""Reading, resampling and writing sound. Samples are mono float32 values between -1 and 1."""

import io
import os
import wave
from typing import NamedTuple

import numpy as np

from raylm.codecs.extras import require
from raylm.errors import UserError
from raylm.storage import Place

ENDINGS = (".wav", ".flac", ".ogg", ".opus", ".mp3")
SAMPLE_RATES = range(1000, 1_000_001)  # Resampling from a rate far below these would fill the memory.
INT16_SCALE = 32768
BLOCK_FRAMES = 1 << 18
# A program that writes a WAV file to a pipe cannot know its length, and declares about 2 or 4 GiB.
MIN_PLACEHOLDER_SIZE = 0x7FFF0000
UNKNOWN_FRAMES = 2**63 - 1  # What libsndfile reports for a stream that declares no length.


class Sound(NamedTuple):
    samples: np.ndarray
    sample_rate: int


class BadAudio(Exception):
    def __init__(self, kind: str, problem: str) -> None:
        self.kind = kind  # "empty", "cut off" or "damaged".
        self.problem = problem  # It follows the name of the recording in a sentence.


def parse(content: bytes) -> Sound:
    """Decode the content of an audio file, and average its channels."""
    if not content:
        raise BadAudio("empty", "is empty")
    _check_wav_length(content)

    soundfile = require("soundfile")
    blocks: list[np.ndarray] = []
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            # Reading in blocks keeps a damaged header from deciding how much memory is taken.
            while not blocks or len(blocks[-1]) == BLOCK_FRAMES:
                block = file.read(BLOCK_FRAMES, dtype="float32")
                blocks.append(block if block.ndim == 1 else block.mean(axis=1))
            sample_rate = file.samplerate
            declared_frames = file.frames if file.format != "MP3" else 0  # An MP3's length is only an estimate.
    except soundfile.LibsndfileError as error:
        raise BadAudio("damaged", f"is damaged, cut off or not audio ({error.error_string.rstrip('.')})") from None

    samples = np.concatenate(blocks)
    if len(samples) < declared_frames < UNKNOWN_FRAMES:
        raise BadAudio("cut off", f"is cut off: it has {len(samples):,} of its {declared_frames:,} samples")
    return checked(samples, sample_rate)


def checked(samples: np.ndarray, sample_rate: int) -> Sound:
    if not len(samples):
        raise BadAudio("empty", "is empty: it has no samples")
    if sample_rate not in SAMPLE_RATES:
        raise BadAudio("damaged", f"is damaged: its sample rate is {sample_rate:,}")
    if not np.isfinite(samples).all():
        raise BadAudio("damaged", "is damaged: some of its samples are not finite")
    return Sound(samples, sample_rate)


def _check_wav_length(content: bytes) -> None:
    """libsndfile reads what there is of a WAV file that is cut off, and reports no error."""
    if content[:4] != b"RIFF" or content[8:12] != b"WAVE":
        return
    position = 12
    while position + 8 <= len(content):
        name = content[position : position + 4]
        size = int.from_bytes(content[position + 4 : position + 8], "little")
        position += 8
        if name == b"data":
            present = len(content) - position
            if present < size < MIN_PLACEHOLDER_SIZE:
                raise BadAudio("cut off", f"is cut off: it has {present:,} of its {size:,} bytes of sound")
            return
        position += size + size % 2  # Chunks start at even positions.


def read_recording(path: str | os.PathLike[str], sample_rate: int) -> np.ndarray:
    """The samples of an audio file, at the given rate."""
    file = Place.of(path)
    if not file.exists() or file.is_folder():
        raise UserError(f"The recording {file} is not a file. Check the path.")
    try:
        sound = parse(file.read())
    except BadAudio as error:
        raise UserError(f"The recording {file} {error.problem}.") from None
    return resample(sound.samples, sound.sample_rate, sample_rate)


def resample(samples: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    return samples if from_rate == to_rate else require("soxr").resample(samples, from_rate, to_rate)


def to_int16(samples: np.ndarray) -> np.ndarray:
    """Samples that were read from a 16-bit file get their very values back. Those that are too loud are clipped."""
    return np.clip(np.rint(samples * INT16_SCALE), -INT16_SCALE, INT16_SCALE - 1).astype(np.int16)


def wav_bytes(samples: np.ndarray, sample_rate: int) -> bytes:
    """The content of a 16-bit WAV file."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(sample_rate)
        file.writeframes(to_int16(samples).tobytes())
    return content.getvalue()
