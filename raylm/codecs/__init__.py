"""Audio codecs, which turn sound into token ids and back.

`describe` tells what a value of `data.codec` means, and `load` gives the codec itself. `interface.py` has what they all
share. `codec2.py`, `transformers_codecs.py` and `focalcodec.py` have one kind each. `audio.py` reads and writes sound.

Their libraries are imported only when a codec is loaded, so training on token ids needs none of them.
"""

from raylm.codecs import codec2, focalcodec, transformers_codecs
from raylm.codecs.interface import Codec
from raylm.errors import UserError
from raylm.vocabulary import CodecInfo

__all__ = ["UNKNOWN", "Codec", "describe", "is_neural", "load", "unknown"]

UNKNOWN = "none"  # The value of `data.codec` for the ids of a codec that raylm does not have.


def describe(name: str) -> CodecInfo:
    if codec2.is_named(name):
        return codec2.describe(name)
    if name in focalcodec.CHECKPOINTS:
        return focalcodec.describe(name)
    return transformers_codecs.describe(name)


def unknown(size: int) -> CodecInfo:
    """A codec of which only the number of ids is known. Each id counts as one second."""
    return CodecInfo(UNKNOWN, f"{UNKNOWN}:{size}", sample_rate=1, frames_per_second=1.0, codebook_sizes=(size,))


def is_neural(info: CodecInfo) -> bool:
    """Whether the codec is a torch model, and so gains from a GPU."""
    return not codec2.is_named(info.name) and info.name != UNKNOWN


def load(info: CodecInfo, device: str = "cpu") -> Codec:
    """`device` matters only for a neural codec. With "auto", that takes a GPU if this process has one."""
    if info.name == UNKNOWN:
        raise UserError(
            f"data.codec={UNKNOWN} stands for token ids alone, and cannot turn sound into ids or ids into sound. "
            "Name the codec in data.codec."
        )
    if codec2.is_named(info.name):
        return codec2.Codec2(info)
    if device == "auto":
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
    if info.name in focalcodec.CHECKPOINTS:
        return focalcodec.FocalCodec(info, device)
    return transformers_codecs.TransformersCodec(info, device)
