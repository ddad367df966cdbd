"""Models of speech: the second stage, output that always decodes, and what `generate` and the report make of it."""

import base64
import io
import json
import math
import re
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import raylm
from raylm import codecs
from raylm.data.speech import transcripts
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.generation import generate_many
from raylm.models.rwkv7_step import fastest_features
from raylm.models.speaking import utterances
from raylm.results.voice import Voice
from raylm.settings import recipe
from raylm.settings.families import parse_model_settings
from raylm.settings.sampling import Sampling
from tests.support import MODELS, ROOT, assert_same_weights, random_model, weights
from tests.without_tune import in_process_tune

STORED = ROOT / "tests/stored/speech-model-v2"
CODEC = codecs.describe("codec2")
VOCABULARY = transcripts.vocabulary_for(CODEC)
RATE = 8000
# Each speaker says each word as a tone of its own pitch and length.
TONES = {("ann", "low"): (150, 3), ("ann", "high"): (400, 2), ("bob", "low"): (110, 4), ("bob", "high"): (900, 3)}


def tone(speaker, word):
    hertz, frames = TONES[speaker, word]
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(320 * frames) / RATE)).astype(np.float32)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    lines = ["file_name,text,speaker"]
    for speaker, word in TONES:
        soundfile.write(folder / f"{speaker}-{word}.wav", tone(speaker, word), RATE)
        lines.append(f"{speaker}-{word}.wav,{word},{speaker}")
    (folder / "metadata.csv").write_text("\n".join(lines))
    return folder


def settings(clips, **changes):
    return {
        "data": {"path": str(clips), "validation_fraction": 0, "cache_dir": str(clips.parent / "speech-cache")},
        "data.seq_len": 40,
        "train": {"steps": 2, "batch_size": 4},
        "cluster.workers": 0,
        **{key.replace("__", "."): value for key, value in changes.items()},
    }


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    """A model that knows the four clips by heart."""
    changes = settings(
        clips,
        model={"width": 32, "layers": 1, "head_size": 16},
        data__prompt_field=["speaker", "text"],
        train__steps=120,
        optim__lr=0.01,
        run__dir=str(tmp_path_factory.mktemp("voice")),
    )
    with raylm.quiet():
        return raylm.pretrain("rwkv7-speech", changes)


def recorded_ids(clips, name):
    return codecs.load(CODEC).encode(*soundfile.read(clips / f"{name}.wav")).tolist()


def untrained(family, vocabulary=VOCABULARY):
    return Blueprint(parse_model_settings({"family": family, **MODELS[family]}), vocabulary, 64).build().eval()


def test_each_speaker_says_each_word_as_in_its_clip(run, clips):
    model = raylm.load(run)
    for speaker in ("ann", "bob"):
        spoken = model.speak(["low", "HIGH"], fields={"speaker": speaker}, temperature=0)
        assert [speech.ids for speech in spoken] == [recorded_ids(clips, f"{speaker}-{w}") for w in ("low", "high")]
        assert all(speech.has_ended for speech in spoken)


def test_a_recording_is_continued(run, clips, cli):
    soundfile.write("start.flac", soundfile.read(clips / "bob-low.wav")[0][:640], RATE)
    flags = ["--field", "speaker=bob", "--temperature", 0, "--json"]
    (row,) = json.loads(cli("generate", run.path, "--prompt", "low", "--recording", "start.flac", *flags).out)
    assert list(map(int, row["generated"].split())) == recorded_ids(clips, "bob-low")[8:]
    assert "has none" in cli("generate", run.path, "--prompt", "start.flac", "--max-tokens", 8, *flags).err


@pytest.mark.parametrize(("family", "codec"), [("rwkv7", "codec2"), ("gpt", "codec2:1300"), ("moe", "codec2:3200")])
def test_an_untrained_model_gives_whole_frames_that_decode(family, codec):
    info = codecs.describe(codec)
    vocabulary = transcripts.vocabulary_for(info)
    model = untrained(family, vocabulary)
    prompts = [[], transcripts.prompt_ids("a", vocabulary), transcripts.prompt_ids("a longer one", vocabulary)]
    with torch.no_grad():
        results = utterances(model, prompts, Sampling(max_tokens=23, temperature=5))
    for utterance in results:
        assert len(codecs.load(info).decode(utterance.ids)) == round(info.seconds(len(utterance.ids)) * RATE) > 0


def test_the_fast_step_of_rwkv7_agrees_with_its_twin():
    model = random_model("rwkv7", dtype=torch.float32)
    step = fastest_features(model)
    assert step != model.features
    ids = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(0))
    cache = raylm.Cache()
    with torch.no_grad():
        # The twin reads the last part, from the cache that the fast step left.
        found = [step(part, cache) for part in ids.split([3, 1, 1, 1, 1, 1, 1, 3], dim=1)]
        torch.testing.assert_close(torch.cat(found, dim=1), model.features(ids), rtol=1e-4, atol=1e-4)
    assert cache.length == 12


def test_a_model_that_wants_to_end_does_so_only_after_a_whole_frame():
    model = untrained("rwkv7")
    logits = model.logits
    model.logits = lambda features: logits(features) + 100 * (torch.arange(1105) == VOCABULARY.end_id)
    with torch.no_grad():
        assert list(map(len, generate_many(model, [[], [5], [5, 600, 1030, 1050]], Sampling()))) == [4, 3, 4]
        for in_lockstep in (False, True):
            (utterance,) = utterances(model, [[]], Sampling(max_tokens=4), in_lockstep=in_lockstep)
            assert len(utterance.ids) == 4 and utterance.has_ended


def test_generate_writes_a_wav_file_and_replaces_only_its_own(run, clips, cli):
    command = ["generate", run.path, "--field", "speaker=ann", "--temperature", 0, "--out"]
    for word in ("high", "low"):
        result = cli(*command, "said.wav", "--prompt", word)
        assert (result.status, result.err) == (0, "") and result.out.strip().endswith("said.wav")
        with wave.open("said.wav") as file:
            assert (file.getframerate(), file.getnframes()) == (RATE, len(tone("ann", word)))
    assert soundfile.SoundFile("said.wav").software.startswith("raylm")

    shutil.copy(clips / "bob-low.wav", "mine.wav")
    edited = bytearray(Path("said.wav").read_bytes())
    edited[100] ^= 1
    Path("edited.wav").write_bytes(edited)
    for name, flags in [("mine.wav", []), ("edited.wav", []), ("said.wav", ["--recording", "said.wav"])]:
        before = Path(name).read_bytes()
        assert cli(*command, name, "--prompt", "low", *flags).status == 2
        assert Path(name).read_bytes() == before

    Path("words.txt").write_text("low\nhigh\n")
    assert cli(*command, "all.wav", "--prompts", "words.txt").status == 0
    assert [soundfile.info(f"all-{number}.wav").frames for number in (1, 2)] == [960, 640]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--prompt lōw --field speaker=ann", 0, "no id for 'ō'"),
        ("--prompt 7 --field speaker=ann", 0, "No transcript in training had '7'"),
        ("--prompt low --field speaker=eve", 0, "It knows 'ann', 'bob'"),
        ("--prompt low --field speaker=bob --temperature 0 --max-tokens 9", 0, "cut off after 8 tokens"),
        ("--prompt low", 2, "--field speaker=ann"),
        ("--prompt low --field voice=ann", 2, "--field speaker=ann"),
        ("--prompt low --field ann", 2, "not a name with a value"),
        ("--field speaker=ann", 2, "The prompt is empty"),
        ("--prompt low --field speaker=ann --stop w", 2, "stop has no effect"),
        ("--prompt low --field speaker=ann --max-tokens 3", 2, "less than one frame"),
        ("--prompt low --field speaker=ann --out said.mp3", 2, "does not end in .wav"),
        ("--prompt low --field speaker=ann --recording gone.wav", 2, "is not a file"),
    ],
)
def test_what_is_wrong_with_a_prompt_is_said(run, cli, flags, status, message):
    result = cli("generate", run.path, "--out", "said.wav", "--max-tokens", 24, *flags.split())
    assert result.status == status and message in " ".join(result.err.split())
    assert Path("said.wav").exists() == (status == 0)


@pytest.mark.parametrize(
    ("model", "message"), [(ROOT / "tests/stored/v1/gpt", "model of text"), (STORED / "first-stage", "which codec")]
)
def test_a_model_without_a_codec_cannot_speak(cli, model, message):
    result = cli("generate", model, "--prompt", "one", "--out", "one.wav")
    assert result.status == 2 and message in " ".join(result.err.split())


def test_the_report_plays_the_samples(run):
    page = Path(raylm.report(run)).read_text()
    (sound,) = re.findall(r'<audio controls src="data:audio/wav;base64,([^"]*)"', page)
    record = json.loads(run.samples_file.read())
    assert soundfile.info(io.BytesIO(base64.b64decode(sound))).frames == 80 * len(record["speech"])
    assert tuple(record["prompt"].split("\n")) in TONES and "media-src data:" in page


def test_bits_per_byte_are_those_of_the_codecs_stream(run, clips):
    model = raylm.load(run)
    requests = [
        (transcripts.prompt_ids(fields, VOCABULARY), [*recorded_ids(clips, "-".join(fields)), VOCABULARY.end_id])
        for fields in TONES
    ]
    bits = -sum(score for score, _ in model.loglikelihood(requests)) / math.log(2)
    frames = sum(frames for _, frames in TONES.values())
    result = raylm.evaluate(run, f"data.path={clips}", f"data.cache_dir={clips.parent / 'speech-cache'}")
    assert result["bits_per_byte"] == pytest.approx(bits / (frames * 28 / 8), rel=1e-3)
    with pytest.raises(UserError, match="never predicted"):
        model.loglikelihood([([1], [1200])])


@pytest.mark.slow
def test_gpt_and_rwkv7_are_compared_in_bits_per_byte_of_the_stream():
    Path("ids.jsonl").write_text(
        "".join(json.dumps({"audio_token": [n, 512, 1024, 1040], "text": "a"}) + "\n" for n in range(60))
    )
    data = {"path": "ids.jsonl", "seq_len": 12, "validation_fraction": 0.2, "cache_dir": "cache"}
    budget = {"lr_trials": 1, "lr_extensions": 0, "seeds": 1, "flops": 1e9}
    with in_process_tune():
        comparison = raylm.compare("rwkv7-speech", "gpt-tiny", {"data": data, "compare": budget, "run.dir": "study"})
    rows = comparison.to_dict()["results"]
    assert {row["candidate"] for row in rows} == {"rwkv7-speech", "gpt-tiny"}
    assert all(0 < row["bits_per_byte"] < 16 for row in rows)
    assert any("stream of codec2:700" in note for note in comparison.notes)


@pytest.mark.slow
def test_a_sharded_model_gains_the_same_ids_and_writes_the_same_sample(workshop, clips):
    runs = []
    for workers, parallel in ((1, "ddp"), (2, "fsdp")):
        changes = settings(clips, train__init_from=str(STORED / "first-stage"), train__parallel=parallel)
        builder = JobBuilder.of(recipe.load("rwkv7-speech", changes | {"run.dir": parallel}))
        runs.append(workshop.train_job(builder.job("test", builder.prepare(map, "test")), workers))
    assert_same_weights(runs[0].best, runs[1].best, tolerance=1e-3)
    assert json.loads(runs[0].samples_file.read()) == json.loads(runs[1].samples_file.read())


@pytest.mark.slow
def test_a_first_stage_cannot_read_until_its_second_stage(clips):
    first_stage = settings(clips, data__codec="codec2", data__transcripts=False, run__dir="first")
    first = raylm.pretrain("gpt-tiny", first_stage)
    assert raylm.load(first).speak(recording=clips / "ann-low.wav", max_tokens=8).seconds > 0
    with pytest.raises(UserError, match="cannot read"):
        raylm.load(first).speak("low")

    second_stage = settings(clips, data__codec="codec2", train__init_from="first", run__dir="second")
    assert raylm.load(raylm.pretrain("gpt-tiny", second_stage)).speak("low", max_tokens=8).seconds > 0
    with pytest.raises(UserError, match="codec"):
        raylm.pretrain("gpt-tiny", second_stage | {"data.codec": "codec2:1300", "run.dir": "other"})


@pytest.mark.parametrize(("family", "is_warned"), [("rwkv7", True), ("gpt", False)])
def test_a_first_stage_that_never_learned_to_begin_says_so(family, is_warned, clips, capsys):
    voice = Voice(untrained(family), provenance={})
    voice.speak([""], {}, clips / "ann-low.wav", {"max_tokens": 4})
    assert "how one begins" not in " ".join(capsys.readouterr().err.split())
    voice.speak([""], {}, None, {"max_tokens": 4})
    assert ("how one begins" in " ".join(capsys.readouterr().err.split())) == is_warned


def test_a_first_stage_of_the_first_release_keeps_its_weights_and_gains_ids_for_text(clips, capsys):
    origin = STORED / "first-stage"
    run = raylm.pretrain("rwkv7-speech", settings(clips, train__init_from=str(origin), optim__lr=1e-12, run__dir="run"))
    assert "does not record which codec" in " ".join(capsys.readouterr().err.split())
    after = weights(run.best)
    assert len(after["emb.weight"]) == 1105 + 128 and after["emb.weight"][1105:].std() > 0.5
    torch.testing.assert_close(after | {"emb.weight": after["emb.weight"][:1105]}, weights(origin))


def test_a_stored_model_of_speech_says_the_same():
    model = raylm.load(STORED / "model")
    for record in map(json.loads, (STORED / "speech.jsonl").read_text().splitlines()):
        assert model.speak(record["text"], fields={"speaker": "ann"}, temperature=0).ids == record["audio_token"]


def test_a_model_of_speech_is_not_exported(cli):
    result = cli("export", STORED / "model", "out")
    assert result.status == 2 and "raylm.load" in result.err and not Path("out").exists()
