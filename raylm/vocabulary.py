"""The facts about a tokenizer that a model needs."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class CodecInfo:
    """What the ids of an audio codec mean. Each frame of audio has one id from each codebook, in order.

    The ids of a codebook follow those of the one before it, so that no two codebooks share an id.
    """

    name: str  # A value of `data.codec` that loads it.
    fingerprint: str  # Two codecs give the same ids if this is equal. For a neural codec, it is a hash of its files.
    sample_rate: int  # That of decoded audio.
    frames_per_second: float
    codebook_sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.codebook_sizes)

    def ids_at(self, position: int) -> range:
        """The ids that can stand at this position of a recording."""
        codebook = position % len(self.codebook_sizes)
        first = sum(self.codebook_sizes[:codebook])
        return range(first, first + self.codebook_sizes[codebook])

    def seconds(self, token_count: int) -> float:
        """The length of the audio that this many ids stand for."""
        return token_count / len(self.codebook_sizes) / self.frames_per_second

    def stream_bytes(self, token_count: int) -> float:
        """The size of this many ids if each takes as many bits as its codebook needs."""
        frame_bits = sum(map(math.log2, self.codebook_sizes))
        return token_count / len(self.codebook_sizes) * frame_bits / 8


@dataclass(frozen=True)
class Vocabulary:
    """The number of token ids, and the ids that have a special meaning."""

    size: int  # The largest token id, plus one.
    end_id: int  # The id that follows every document.
    is_text: bool = True  # False for a corpus that comes as token ids, such as those of a speech codec.
    unknown_id: int | None = None  # The id for text that the tokenizer cannot represent, if it has such an id.
    prompt_only: int = 0  # How many of the last ids are read but never predicted: the text ids of a model of speech.
    codec: CodecInfo | None = None  # For speech: the codec whose ids come before the end id.

    @property
    def scored_size(self) -> int:
        """The number of ids that can be targets. They come first."""
        return self.size - self.prompt_only

    def to_dict(self) -> dict[str, Any]:
        """What is stored. A vocabulary that is not for speech is stored as the first release did it."""
        return {key: value for key, value in asdict(self).items() if key not in ("prompt_only", "codec") or value}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        values = dict(stored)
        codec = stored.get("codec")
        if codec is not None:
            values["codec"] = CodecInfo(**codec | {"codebook_sizes": tuple(codec["codebook_sizes"])})
        return cls(**values)
