"""What all codecs share: resampling, and laying out the codes of each frame as token ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from raylm.codecs import audio
from raylm.errors import UserError
from raylm.vocabulary import CodecInfo


class Codec(ABC):
    """A subclass converts between samples and codes [frames, codebooks], in which each codebook counts from 0."""

    def __init__(self, info: CodecInfo, input_rate: int) -> None:
        self.info = info
        self._input_rate = input_rate
        self._first_ids = _first_ids(info)

    @property
    def sample_rate(self) -> int:
        return self.info.sample_rate

    def encode(self, samples: np.ndarray, sample_rate: int | None = None) -> np.ndarray:
        """The ids of mono samples between -1 and 1, which by default are at this codec's rate.

        Silence fills the last frame.
        """
        samples = audio.resample(np.asarray(samples, np.float32), sample_rate or self.sample_rate, self._input_rate)
        frame_samples = round(self._input_rate / self.info.frames_per_second)
        padding = -len(samples) % frame_samples if len(samples) else frame_samples
        codes = self._encode(np.pad(samples, (0, padding)))
        return (codes + self._first_ids).ravel().astype(np.uint32)

    def decode(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """The mono float32 samples of whole frames of ids."""
        ids = np.asarray(ids, np.int64)
        problem = layout_problem(ids, self.info)
        if problem:
            raise UserError(f"These ids cannot be decoded: {problem}.")
        if not len(ids):
            return np.empty(0, np.float32)
        return self._decode(ids.reshape(-1, len(self._first_ids)) - self._first_ids)

    @abstractmethod
    def _encode(self, samples: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _decode(self, codes: np.ndarray) -> np.ndarray: ...


def layout_problem(ids: np.ndarray, info: CodecInfo) -> str | None:
    """A phrase that says why these ids are not a recording of this codec, or None if they are."""
    first_ids = np.resize(_first_ids(info), len(ids))
    sizes = np.resize(info.codebook_sizes, len(ids))
    misplaced = np.flatnonzero((ids < first_ids) | (ids >= first_ids + sizes))
    if len(misplaced):
        position = int(misplaced[0])
        allowed = info.ids_at(position)
        return f"token {position + 1} is {ids[position]}, but {info.name} has only {allowed[0]}…{allowed[-1]} there"
    if len(ids) % len(info.codebook_sizes):
        return f"a frame of {info.name} has {len(info.codebook_sizes)} ids, so {len(ids):,} are not whole frames"
    return None


def _first_ids(info: CodecInfo) -> np.ndarray:
    return np.cumsum([0, *info.codebook_sizes[:-1]])
