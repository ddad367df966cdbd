"""Speech that a model generated, and how it is written to a file or a page."""

import base64
import hashlib
import os
from dataclasses import dataclass, field

import numpy as np

from raylm.codecs.audio import wav_bytes
from raylm.errors import UserError
from raylm.storage import Place

_RIFF_HEADER_BYTES = 8
_SOFTWARE_TAG_BYTES = 44  # The length of what `_software_tag` returns.


@dataclass(frozen=True, eq=False)
class Speech:
    """What `Model.speak` returns. A notebook shows it as a player."""

    samples: np.ndarray = field(repr=False)  # Mono float32, between -1 and 1.
    sample_rate: int
    ids: list[int] = field(repr=False)  # The codec's ids, which the samples were decoded from.
    has_ended: bool  # Whether the model stopped by itself. If not, `max_tokens` cut it off.

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> str:
        """Write a 16-bit WAV file, and return its path. No file is replaced but one that this wrote, unchanged."""
        file = Place.of(path)
        check_is_free(file)
        chunks = wav_bytes(self.samples, self.sample_rate)[_RIFF_HEADER_BYTES:]
        chunks += _software_tag(chunks)
        file.write(b"RIFF" + len(chunks).to_bytes(4, "little") + chunks)
        return str(file)

    def _repr_html_(self) -> str:
        return f'<audio controls src="{data_uri(self.samples, self.sample_rate)}"></audio>'


def data_uri(samples: np.ndarray, sample_rate: int) -> str:
    """The sound in a form that an HTML page can hold."""
    return "data:audio/wav;base64," + base64.b64encode(wav_bytes(samples, sample_rate)).decode()


def check_is_free(file: Place) -> None:
    """Raise unless speech may be written to this file."""
    if not file.name.lower().endswith(".wav"):
        raise UserError(f"Speech is written as WAV, but {file} does not end in .wav. Choose a name that does.")
    if file.exists() and (file.is_folder() or not _is_generated(file.read())):
        raise UserError(f"{file} exists and is not speech that raylm generated. Choose another file.")


def _software_tag(chunks: bytes) -> bytes:
    """WAV's standard tag for the program that wrote a file. With the hash, a file that was edited no longer fits it."""
    software = f"raylm {hashlib.sha256(chunks).hexdigest()[:17]}\0".encode()
    info = b"INFOISFT" + len(software).to_bytes(4, "little") + software
    return b"LIST" + len(info).to_bytes(4, "little") + info


def _is_generated(content: bytes) -> bool:
    return content[-_SOFTWARE_TAG_BYTES:] == _software_tag(content[_RIFF_HEADER_BYTES:-_SOFTWARE_TAG_BYTES])
