"""FocalCodec (Della Libera et al., 2025), the codec of the model that `rwkv7` reproduces. It has one codebook."""

from typing import NamedTuple

import numpy as np

from raylm.codecs.extras import require
from raylm.codecs.interface import Codec
from raylm.errors import UserError
from raylm.vocabulary import CodecInfo

INPUT_RATE = 16_000
REQUIREMENT = "focalcodec@git+https://github.com/lucadellalib/focalcodec.git"


class Checkpoint(NamedTuple):
    output_rate: int
    frames_per_second: float
    codebook_size: int


# From the table in its README. With this, its token ids can be trained on without the library or the weights.
CHECKPOINTS = {
    "lucadellalib/focalcodec_12_5hz": Checkpoint(16_000, 12.5, 8192),
    "lucadellalib/focalcodec_25hz": Checkpoint(16_000, 25.0, 8192),
    "lucadellalib/focalcodec_50hz": Checkpoint(16_000, 50.0, 8192),
    "lucadellalib/focalcodec_50hz_2k_causal": Checkpoint(24_000, 50.0, 2048),
    "lucadellalib/focalcodec_50hz_4k_causal": Checkpoint(24_000, 50.0, 4096),
    "lucadellalib/focalcodec_50hz_65k_causal": Checkpoint(24_000, 50.0, 65536),
}


def describe(name: str) -> CodecInfo:
    output_rate, frames_per_second, codebook_size = CHECKPOINTS[name]
    return CodecInfo(name, name, output_rate, frames_per_second, (codebook_size,))


class FocalCodec(Codec):
    def __init__(self, info: CodecInfo, device: str) -> None:
        super().__init__(info, INPUT_RATE)
        library = require("focalcodec", REQUIREMENT)
        try:
            model = library.FocalCodec.from_pretrained(info.name)
        except RuntimeError as error:
            raise UserError(f"{info.name} cannot be loaded ({error.__cause__ or error}).") from None
        self._model = model.eval().requires_grad_(False).to(device)
        self._device = device

    def _encode(self, samples: np.ndarray) -> np.ndarray:
        import torch

        tokens = self._model.sig_to_toks(torch.tensor(samples[None], device=self._device))  # [1, frames]
        return tokens.T.cpu().numpy()

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        import torch

        return self._model.toks_to_sig(torch.tensor(codes.T, device=self._device))[0].cpu().numpy()
