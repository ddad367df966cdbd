"""Codec 2, David Rowe's speech codec for radio. It has no weights, and `pycodec2` bundles the library.

A frame is a string of bits. raylm cuts it between the codec's own fields, and each piece is one token.
"""

from typing import NamedTuple

import numpy as np

from raylm.codecs import audio
from raylm.codecs.extras import require
from raylm.codecs.interface import Codec
from raylm.errors import UserError
from raylm.vocabulary import CodecInfo

NAME = "codec2"
DEFAULT_MODE = "700"
SAMPLE_RATE = 8000


class Mode(NamedTuple):
    frame_samples: int
    token_bits: tuple[int, ...]  # Any bits of the frame after these are unused.


# Four modes end in ten line spectral pairs of 4, 4, 4, 4, 4, 4, 4, 3, 3 and 2 bits, which are taken two at a time.
_SPECTRUM = (8, 8, 8, 7, 5)
# By bits a second. Before the spectrum come the flags for voicing, the pitch and the energy.
MODES = {
    "700": Mode(320, (9, 9, 4, 6)),  # This is 700C: two stages of the spectrum, and then the energy and the pitch.
    "1200": Mode(320, (2, 8, 2, 8, 9, 9, 9)),
    "1300": Mode(320, (4, 7, 5, *_SPECTRUM)),
    "1400": Mode(320, (2, 8, 2, 8, *_SPECTRUM)),
    "1600": Mode(320, (9, 5, 9, 5, *_SPECTRUM)),
    "2400": Mode(160, (9, 1, *_SPECTRUM)),
    "3200": Mode(160, (9, 5, 10, 10, 10, 10, 10)),
}


def is_named(name: str) -> bool:
    return name.partition(":")[0].lower() == NAME


def describe(name: str) -> CodecInfo:
    mode = _mode_in(name)
    if mode not in MODES:
        raise UserError(f"data.codec={name} is no mode of Codec 2. After the colon, give one of {', '.join(MODES)}.")
    frame_samples, token_bits = MODES[mode]
    full_name = f"{NAME}:{mode}"
    sizes = tuple(2**bits for bits in token_bits)
    return CodecInfo(full_name, full_name, SAMPLE_RATE, SAMPLE_RATE / frame_samples, sizes)


def _mode_in(name: str) -> str:
    mode = name.partition(":")[2] or DEFAULT_MODE
    return "700" if mode.upper() == "700C" else mode


class Codec2(Codec):
    """The library keeps state between frames, so each recording gets a fresh coder. One call handles only one frame."""

    def __init__(self, info: CodecInfo) -> None:
        super().__init__(info, SAMPLE_RATE)
        self._library = require("pycodec2")
        mode = _mode_in(info.name)
        self._bit_rate = int(mode)
        self._frame_samples, token_bits = MODES[mode]
        self._masks = np.array(info.codebook_sizes, np.uint64) - 1
        self._shifts = (64 - np.cumsum(token_bits)).astype(np.uint64)  # A frame fills a 64-bit word from the top.

    def _encode(self, samples: np.ndarray) -> np.ndarray:
        coder = self._library.Codec2(self._bit_rate)
        frames = audio.to_int16(samples).reshape(-1, self._frame_samples)
        words = np.frombuffer(b"".join(coder.encode(frame).ljust(8, b"\0") for frame in frames), ">u8")
        return ((words[:, None] >> self._shifts) & self._masks).astype(np.int64)

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        coder = self._library.Codec2(self._bit_rate)
        words = (codes.astype(np.uint64) << self._shifts).sum(axis=1)
        frames = [coder.decode(word.to_bytes(8)[: coder.bytes_per_frame()]) for word in words.tolist()]
        return np.concatenate(frames).astype(np.float32) / audio.INT16_SCALE
