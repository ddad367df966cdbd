"""The neural codecs of transformers, by their name on the hub or by their folder.

Where there are several codebooks, each refines those before it. So `NAME:4` can keep only the first four.
Recordings are encoded one at a time, since padding to a batch's length would change their ids.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from raylm.codecs.extras import require
from raylm.codecs.interface import Codec
from raylm.errors import UserError
from raylm.storage import Place, digest, hub
from raylm.vocabulary import CodecInfo

MODEL_TYPES = ("dac", "encodec", "mimi", "neucodec", "wavtokenizer", "xcodec2")
TYPES_WITH_FEATURES = ("neucodec", "xcodec2")  # They read a spectrogram as well as the samples.
CONFIG = "config.json"
WEIGHTS_ENDING = ".safetensors"
REQUIREMENT = "transformers>=5.27"


class _Shape(NamedTuple):
    input_rate: int
    output_rate: int
    frame_samples: int  # At the input rate.
    codebook_size: int
    codebooks: int


def describe(name: str) -> CodecInfo:
    source, codebooks = _split_name(name)
    folder, source = _locate(source)
    shape = _shape(_read_config(folder))
    if codebooks is None:
        codebooks = shape.codebooks
    if not 1 <= codebooks <= shape.codebooks:
        raise UserError(f"data.codec={name}: the number after the colon is that of codebooks, 1 to {shape.codebooks}.")
    return CodecInfo(
        name=f"{source}:{codebooks}",
        fingerprint=_fingerprint(folder, codebooks),
        sample_rate=shape.output_rate,
        frames_per_second=shape.input_rate / shape.frame_samples,
        codebook_sizes=(shape.codebook_size,) * codebooks,
    )


def _split_name(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+):(\d{1,4})", name)
    return (match[1], int(match[2])) if match else (name, None)


def _locate(source: str) -> tuple[Place, str]:
    """The codec's local folder, and a name that will always mean these files."""
    if hub.is_hub_name(source):
        try:
            downloaded, commit = hub.download(source, "*.json", f"*{WEIGHTS_ENDING}")
        except UserError as error:
            raise UserError(f"data.codec: {error} The built-in codec is codec2.") from None
        return Place.of(downloaded), hub.at_commit(source, commit)
    folder = Place.of(source)
    if not folder.is_local or not (folder / CONFIG).exists():
        raise UserError(
            f"data.codec: {folder} is not a local folder with a {CONFIG}. Give codec2, or the name or folder of one of "
            "transformers' codecs. A model needs that folder to stay where it was."
        )
    return folder, str(folder)


def _fingerprint(folder: Place, codebooks: int) -> str:
    weights = sorted((file for file in folder.children() if file.name.endswith(WEIGHTS_ENDING)), key=str)
    if not weights:
        raise UserError(f"data.codec: {folder} has no {WEIGHTS_ENDING} file. Save the codec with `save_pretrained`.")
    return digest([[file.digest() for file in [folder / CONFIG, *weights]], codebooks])


def _read_config(folder: Place) -> Any:
    stored = (folder / CONFIG).read_json()
    model_type = stored.get("model_type") if isinstance(stored, dict) else None
    if model_type not in MODEL_TYPES:
        raise UserError(
            f"data.codec: {folder} holds a model of the type {model_type}. Give one of {', '.join(MODEL_TYPES)}."
        )
    with _explaining_failure(folder):
        config = require("transformers", REQUIREMENT).AutoConfig.from_pretrained(folder.path)
    has_scales = getattr(config, "normalize", False) or getattr(config, "chunk_length_s", None)
    if has_scales or getattr(config, "audio_channels", 1) != 1:
        raise UserError(
            f"data.codec: {folder} codes stereo, or needs scales beside its ids. Use a mono codec for speech, such as "
            "facebook/encodec_24khz."
        )
    return config


def _shape(config: Any) -> _Shape:
    if config.model_type == "neucodec":
        rates = (config.input_sampling_rate, config.output_sampling_rate)
        return _Shape(*rates, config.encoder_hop_length, math.prod(config.quantization_levels), codebooks=1)

    rates = (config.sampling_rate, config.sampling_rate)
    match config.model_type:
        case "xcodec2":
            return _Shape(*rates, config.hop_length, math.prod(config.quantization_levels), codebooks=1)
        case "wavtokenizer":
            return _Shape(*rates, config.hop_length, config.codebook_size, codebooks=1)
        case "dac":
            return _Shape(*rates, config.hop_length, config.codebook_size, config.n_codebooks)
        case "mimi":
            return _Shape(*rates, config.frame_size, config.codebook_size, config.num_quantizers)
    return _Shape(*rates, config.hop_length, config.codebook_size, config.num_quantizers)


@contextmanager
def _explaining_failure(folder: Place) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers, safetensors and huggingface_hub each have their own types.
        reason = " ".join(str(error).split())
        raise UserError(f"data.codec: transformers cannot load {folder} ({reason}).") from None


class TransformersCodec(Codec):
    def __init__(self, info: CodecInfo, device: str) -> None:
        folder, _ = _locate(_split_name(info.name)[0])
        if _fingerprint(folder, len(info.codebook_sizes)) != info.fingerprint:
            raise UserError(f"The codec in {folder} has changed since it made these ids. Restore its files.")
        self._config = _read_config(folder)
        super().__init__(info, _shape(self._config).input_rate)

        transformers = require("transformers", REQUIREMENT)
        transformers.logging.disable_progress_bar()
        self._extractor = None
        with _explaining_failure(folder):
            model, report = transformers.AutoModel.from_pretrained(folder.path, output_loading_info=True)
            if self._config.model_type in TYPES_WITH_FEATURES:
                self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder.path)
        if report["missing_keys"]:  # transformers would leave those random.
            raise UserError(
                f"data.codec: the weights in {folder} lack {min(report['missing_keys'])}. Fetch them again."
            )
        self._model = model.float().eval().requires_grad_(False).to(device)
        self._device = device

    def _encode(self, samples: np.ndarray) -> np.ndarray:
        import torch

        inputs: dict[str, Any] = {"input_values": torch.tensor(samples[None, None], device=self._device)}
        if self._extractor:
            inputs = self._extractor(samples, sampling_rate=self._input_rate, return_tensors="pt").to(self._device)
        elif self._config.model_type == "encodec":
            inputs["bandwidth"] = max(self._config.target_bandwidths)
        codes = self._model.encode(**inputs).audio_codes  # [..., codebooks, frames]
        return codes.flatten(end_dim=-2)[: len(self.info.codebook_sizes)].T.cpu().numpy()

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        import torch

        batch = torch.tensor(codes.T[None], device=self._device)  # [1, codebooks, frames]
        if self._config.model_type == "encodec":  # It takes a list of chunks, each with its scale.
            decoded = self._model.decode(batch[None], audio_scales=[None])
        else:
            decoded = self._model.decode(audio_codes=batch)
        return decoded.audio_values.flatten().cpu().numpy()
