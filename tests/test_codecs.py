"""The audio codecs, each against its own library, and the reading of sound."""

import sys
import tarfile
import types
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pycodec2
import pytest
import torch

from raylm import codecs
from raylm.codecs import audio, codec2
from raylm.errors import UserError
from tests.recordings import audio_file, voice, write, write_audio_folder
from tests.support import prepared, shared, stream


def load(name):
    return codecs.load(codecs.describe(name))


def test_codec2_gives_the_tokens_that_its_own_command_line_gave():
    table = pq.read_table(shared("data/speech/codec2_700c_tokens.parquet")).to_pylist()
    expected = {Path(row["file_name"]).stem: row["audio_token"] for row in table}
    codec = load("codec2")
    with tarfile.open(shared("data/speech/fsdd.tar.gz")) as archive:
        members = [member for member in archive if member.name.endswith("_3.wav")]
        for member in members:
            sound = audio.parse(archive.extractfile(member).read())
            assert codec.encode(*sound).tolist() == expected[Path(member.name).stem], member.name
    assert len(members) == 60


@pytest.mark.parametrize("mode", codec2.MODES)
def test_the_tokens_of_each_mode_hold_all_bits_of_all_frames(mode):
    samples = voice(3, seconds=0.4) + np.random.default_rng(0).normal(0, 0.02, 3200).astype(np.float32)
    codec = load(f"codec2:{mode}")
    library = pycodec2.Codec2(int(mode))
    frames = [library.encode(frame) for frame in audio.to_int16(samples).reshape(-1, library.samples_per_frame())]

    ids = codec.encode(samples).tolist()
    bits = ""
    for position, token in enumerate(ids):
        allowed = codec.info.ids_at(position)
        bits += format(allowed.index(token), f"0{len(allowed).bit_length() - 1}b")
    used = len(bits) // len(frames)
    spelled = [format(int.from_bytes(frame), f"0{8 * len(frame)}b") for frame in frames]
    assert bits == "".join(frame[:used] for frame in spelled)
    assert "1" not in "".join(frame[used:] for frame in spelled)
    assert codec.info.seconds(len(ids)) == pytest.approx(0.4)

    decoded = codec.decode(ids)
    assert decoded.shape == samples.shape and decoded.dtype == np.float32
    peak_hertz = np.abs(np.fft.rfft(decoded)).argmax() / 0.4
    assert min(abs(peak_hertz - 121 * order) for order in (1, 2, 3)) < 12


def test_ids_that_are_no_recording_are_refused():
    codec = load("codec2")
    assert len(codec.decode([])) == 0 and len(codec.encode(np.zeros(1))) == 4
    with pytest.raises(UserError, match="token 2 is 5, but codec2:700 has only 512…1023"):
        codec.decode([5, 5, 1024, 1040])
    with pytest.raises(UserError, match="not whole frames"):
        codec.decode([5, 512])
    with pytest.raises(UserError, match="give one of 700, 1200"):
        codecs.describe("codec2:450")


@pytest.mark.parametrize(
    ("rate", "format", "subtype"),
    [
        (8000, "WAV", "PCM_U8"),
        (11025, "WAV", "ULAW"),
        (16000, "WAV", "PCM_32"),
        (22050, "FLAC", "PCM_16"),
        (44100, "WAVEX", "FLOAT"),
        (48000, "FLAC", "PCM_24"),
        (48000, "OGG", "OPUS"),
        (44100, "MP3", "MPEG_LAYER_III"),
    ],
)
def test_any_rate_and_sample_format_in_stereo_gives_the_same_sound(rate, format, subtype):
    mono = voice(1, rate)
    write("clip", audio_file(np.stack([1.5 * mono, 0.5 * mono], axis=1), rate, format, subtype))
    np.testing.assert_allclose(audio.read_recording("clip", 8000), voice(1), atol=0.03)


@pytest.mark.parametrize("block_frames", [1, 2, 100])
def test_a_written_wav_file_reads_back_and_so_does_one_from_a_pipe(block_frames, monkeypatch):
    monkeypatch.setattr(audio, "BLOCK_FRAMES", block_frames)
    content = audio.wav_bytes(np.array([0.5, -0.25, 2.0]), 24000)
    for variant in (content, content[:40] + b"\xff\xff\xff\xff" + content[44:]):
        samples, rate = audio.parse(variant)
        assert samples.tolist() == [0.5, -0.25, 32767 / 32768] and rate == 24000


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycodec2", None)
    with pytest.raises(UserError, match=r"pip install 'raylm\[speech\]'"):
        load("codec2")


SMALL = {"num_filters": 4, "hidden_size": 16, "codebook_size": 16, "upsampling_ratios": [4, 2], "sampling_rate": 800}
NEURAL_CONFIGS = {
    "encodec": SMALL | {"num_lstm_layers": 1, "target_bandwidths": [0.4, 3.0]},
    "mimi": SMALL
    | {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 3, "upsample_groups": 16}
    | {"num_hidden_layers": 1, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2},
    "dac": {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "downsampling_ratios": [2, 4], "n_codebooks": 3}
    | {"codebook_size": 16, "sampling_rate": 800},
    "wavtokenizer": SMALL
    | {"codebook_dim": 16, "decoder_hidden_size": 32, "decoder_intermediate_size": 32, "decoder_num_layers": 1},
}


def save_random_codec(kind, folder, seed=0):
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **NEURAL_CONFIGS[kind])).eval()
    for name, buffer in model.named_buffers():
        if name.endswith(("embed", "embed_sum")):  # These codebooks start as zeros.
            buffer.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("kind", "codebooks"), [("encodec", 3), ("mimi", 2), ("dac", 3), ("wavtokenizer", 1)])
def test_a_codec_of_transformers_gives_its_own_codes_frame_by_frame(kind, codebooks):
    model = save_random_codec(kind, "codec")
    codec = load(f"./codec:{codebooks}")
    samples = np.random.default_rng(0).normal(0, 0.5, 160).astype(np.float32)
    options = {"encodec": {"bandwidth": 3.0}, "mimi": {"num_quantizers": 2}}.get(kind, {})
    with torch.no_grad():
        codes = model.encode(torch.tensor(samples)[None, None], **options).audio_codes[..., :codebooks, :]
        scales = {"audio_scales": [None]} if kind == "encodec" else {}
        expected = model.decode(audio_codes=codes, **scales).audio_values.flatten()

    ids = codec.encode(samples)
    by_codebook = codes.reshape(codebooks, -1)
    for codebook in range(codebooks):
        assert ids[codebook::codebooks].tolist() == (by_codebook[codebook] + 16 * codebook).tolist()
    assert codec.info.seconds(len(ids)) == pytest.approx(0.2)
    np.testing.assert_allclose(codec.decode(ids), expected, atol=1e-6)


def test_the_weights_of_a_codec_are_part_of_the_identity_of_its_data():
    write_audio_folder("clips")
    save_random_codec("dac", "codec")
    first = prepared("clips", codec="codec:2")
    assert first.vocabulary.codec.name == f"{Path('codec').absolute()}:2"
    expected = codecs.load(first.vocabulary.codec).encode(*audio.parse(Path("clips/3.wav").read_bytes()))
    assert stream(first)[-len(expected) - 1 :] == [*expected, 32]

    save_random_codec("dac", "codec", seed=1)
    assert prepared("clips", codec="codec:2").identity != first.identity
    with pytest.raises(UserError, match="has changed since it made these ids"):
        codecs.load(first.vocabulary.codec)
    with pytest.raises(UserError, match="codebooks, 1 to 3"):
        codecs.describe("./codec:4")
    write("other/config.json", '{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="holds a model of the type gpt2"):
        codecs.describe("./other")


@pytest.mark.gpu
def test_a_neural_codec_on_a_gpu_decodes_as_on_the_cpu():
    save_random_codec("dac", "codec")
    info = codecs.describe("./codec")
    on_gpu = codecs.load(info, "auto")
    ids = on_gpu.encode(voice(1), 8000)
    np.testing.assert_allclose(on_gpu.decode(ids), codecs.load(info).decode(ids), atol=1e-2)


def test_focalcodec_is_called_as_its_readme_shows(monkeypatch):
    """The library is not on PyPI, so this checks only the shapes and rates that raylm hands to a stand-in."""

    class StandIn(torch.nn.Module):
        from_pretrained = classmethod(lambda cls, name: cls())

        def sig_to_toks(self, signal):
            return torch.arange(signal.shape[1] // 1280).expand(len(signal), -1)

        def toks_to_sig(self, tokens):
            return tokens.repeat_interleave(1280, dim=1).float()

    monkeypatch.setitem(sys.modules, "focalcodec", types.SimpleNamespace(FocalCodec=StandIn))
    codec = load("lucadellalib/focalcodec_12_5hz")
    assert codec.encode(voice(0), 8000).tolist() == [0, 1, 2]
    assert codec.decode([7, 8191]).tolist() == [7] * 1280 + [8191] * 1280
