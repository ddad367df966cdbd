"""Trains `rwkv7-speech` on spoken digits, and measures how well and how fast it then says them.

The makers of the Free Spoken Digit Dataset hold out takes 0 to 4. Neither the model nor the classifier sees those here.
"""

import csv
import io
import re
import tarfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import raylm
from benchmarks.digit_judges import WORDS, Classifier, Whisper
from benchmarks.measure import Bench, show
from raylm import codecs

FIRST_TRAINING_TAKE = 5
SAMPLES_OF_EACH_DIGIT = 10
FIRST_SEED = 7000  # No seed from here on was used to choose the recipe or the temperature.
COPY_SIMILARITY = 0.9  # A sample is a copy if this fraction of its ids stand, in place, in one training clip.


class Clip(NamedTuple):
    name: str
    digit: int
    take: int
    content: bytes


def read_clips(archive: Path) -> list[Clip]:
    clips = []
    with tarfile.open(archive) as members:
        for member in members:
            match = re.search(r"(\d)_[a-z]+_(\d+)\.wav$", member.name)
            file = members.extractfile(member)
            if match and file:
                clips.append(Clip(match[0], digit=int(match[1]), take=int(match[2]), content=file.read()))
    return sorted(clips)


def write_corpus(folder: Path, clips: list[Clip]) -> None:
    folder.mkdir()
    with (folder / "metadata.csv").open("w", newline="") as file:
        metadata = csv.writer(file)
        metadata.writerow(["file_name", "text"])
        for clip in clips:
            (folder / clip.name).write_bytes(clip.content)
            metadata.writerow([clip.name, WORDS[clip.digit]])


def similarity(ids: list[int], training_ids: list[np.ndarray]) -> float:
    """The largest fraction of these ids that one training clip has at the same positions."""
    return max(int((other[: len(ids)] == ids[: len(other)]).sum()) for other in training_ids) / len(ids)


def train(bench: Bench, clips: list[Clip]) -> raylm.Run:
    write_corpus(bench.folder / "clips", clips)
    settings = [f"data.path={bench.folder / 'clips'}", f"run.dir={bench.folder / 'run'}"]
    started, started_cpu = time.perf_counter(), time.process_time()
    with raylm.quiet():
        run = raylm.pretrain("rwkv7-speech", *settings, "cluster.workers=0", "cluster.threads=1", "cluster.device=cpu")
    show("Encoding and training, wall seconds", [time.perf_counter() - started], ".0f")
    show("Encoding and training, CPU seconds", [time.process_time() - started_cpu], ".0f")
    show("Validation bits per byte of the codec's stream", [run.report["val"]["bits_per_byte"]])
    return run


def speak(model: raylm.Model, digits: list[int]) -> list[raylm.Speech]:
    """One sample at a time, each from a seed of its own, with the default sampling settings."""
    started, started_cpu = time.perf_counter(), time.process_time()
    spoken = [model.speak(WORDS[digit], seed=FIRST_SEED + number) for number, digit in enumerate(digits)]
    seconds = sum(speech.seconds for speech in spoken)
    show("Generating against real time, by the wall clock", [seconds / (time.perf_counter() - started)])
    show("Generating against real time, by CPU time", [seconds / (time.process_time() - started_cpu)])
    return spoken


def show_accuracy(label: str, heard: list[int], digits: list[int]) -> None:
    print(f"{label}: {int(np.equal(heard, digits).sum())} of {len(digits)}", flush=True)


def run(bench: Bench) -> None:
    clips = read_clips(bench.corpus("speech/fsdd.tar.gz"))
    training = [clip for clip in clips if clip.take >= FIRST_TRAINING_TAKE]
    held_out = [clip for clip in clips if clip.take < FIRST_TRAINING_TAKE]
    model = raylm.load(train(bench, training), device="cpu")
    digits = list(range(len(WORDS))) * SAMPLES_OF_EACH_DIGIT
    spoken = speak(model, digits)

    assert model.module.vocabulary.codec is not None
    codec = codecs.load(model.module.vocabulary.codec)
    ids = {clip: codec.encode(*soundfile.read(io.BytesIO(clip.content))) for clip in clips}
    training_ids = [ids[clip] for clip in training]
    similarities = [similarity(speech.ids, training_ids) for speech in spoken]
    print(f"Samples that copy a training clip: {sum(each >= COPY_SIMILARITY for each in similarities)}")
    print(f"Samples that never stop: {sum(not speech.has_ended for speech in spoken)}")
    print(f"Distinct samples: {len({tuple(speech.ids) for speech in spoken})}")
    show("Similarity to the nearest training clip, of samples", similarities, ".2f")
    show("The same, of held-out clips", [similarity(ids[clip].tolist(), training_ids) for clip in held_out], ".2f")

    print(f"Chance: {1 / len(WORDS):.0%}")
    samples = [speech.samples for speech in spoken]
    classifier = Classifier([codec.decode(each) for each in training_ids], [clip.digit for clip in training])
    show_accuracy("Classifier, samples", classifier(samples), digits)
    heard = classifier([codec.decode(ids[clip]) for clip in held_out])
    show_accuracy("Classifier, held-out clips through the codec", heard, [clip.digit for clip in held_out])

    whisper = Whisper()
    show_accuracy("Whisper, samples", whisper(samples), digits)
    first_takes = [clip for clip in held_out if clip.take == 0]  # Whisper is slow, so it gets one take of each.
    heard = whisper([codec.decode(ids[clip]) for clip in first_takes])
    show_accuracy("Whisper, held-out clips through the codec", heard, [clip.digit for clip in first_takes])
