"""Times the whole `raylm prepare` command on the spoken digits, against their length in seconds.

The baseline is pycodec2 alone, on samples that are already in memory.
"""

import json
import resource
import shutil
import sys
import tarfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pycodec2
import soundfile
import soxr

import raylm
from benchmarks.measure import Bench, alternate, run_raylm, show

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SAMPLE_RATE = 8000
FRAME_SAMPLES = 320
STUDIO_RATE = 22_050  # That of LJ Speech.


class Timing(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


def run(bench: Bench) -> None:
    with tarfile.open(bench.corpus("speech/fsdd.tar.gz")) as archive:
        archive.extractall(bench.folder, filter="data")
    wav_folder = bench.folder / "fsdd/recordings"
    clips = {file.stem: soundfile.read(file, dtype="int16")[0] for file in sorted(wav_folder.glob("*.wav"))}
    _write_metadata(wav_folder, ".wav")

    flac_folder = bench.folder / "flac"
    flac_folder.mkdir()
    for name, samples in clips.items():
        soundfile.write(flac_folder / f"{name}.flac", soxr.resample(samples, SAMPLE_RATE, STUDIO_RATE), STUDIO_RATE)
    _write_metadata(flac_folder, ".flac")

    audio_seconds = sum(map(len, clips.values())) / SAMPLE_RATE
    print(f"{len(clips):,} clips, {audio_seconds:.0f} s of audio")
    variants = {
        "raylm, WAV at 8 kHz": partial(_prepare, bench, wav_folder, len(clips)),
        "raylm, FLAC at 22.05 kHz": partial(_prepare, bench, flac_folder, len(clips)),
        "raylm.prepare in a running process, WAV": partial(_prepare_here, bench, wav_folder),
        "pycodec2 alone": partial(_encode_bare, list(clips.values())),
    }
    for name, timings in alternate(variants, bench.repeats).items():
        show(f"{name}: wall seconds", [timing.wall_seconds for timing in timings])
        show(f"{name}: CPU seconds", [timing.cpu_seconds for timing in timings])
        show(f"{name}: times real time, by wall time", [audio_seconds / timing.wall_seconds for timing in timings])
        show(f"{name}: times real time, by CPU time", [audio_seconds / timing.cpu_seconds for timing in timings])


def _write_metadata(folder: Path, ending: str) -> None:
    rows = [f"{file.name},{WORDS[int(file.name[0])]}\n" for file in sorted(folder.glob(f"*{ending}"))]
    (folder / "metadata.csv").write_text("file_name,text\n" + "".join(rows))


def _prepare(bench: Bench, folder: Path, clip_count: int, _round: int) -> Timing:
    cache = bench.folder / "cache"
    cpu_before = _cpu_seconds_of_children()
    command = run_raylm("prepare", f"data.path={folder}", "data.codec=codec2", f"data.cache_dir={cache}", "--json")
    cpu_seconds = _cpu_seconds_of_children() - cpu_before
    shutil.rmtree(cache)

    prepared = sum(split["documents"] for split in json.loads(command.output)["splits"].values())
    if prepared != clip_count:
        sys.exit(f"raylm prepared {prepared} of the {clip_count} clips in {folder}.")
    return Timing(command.seconds, cpu_seconds)


def _prepare_here(bench: Bench, folder: Path, _round: int) -> Timing:
    """Without the start of Python and most imports, which a larger corpus does not notice."""
    cache = bench.folder / "cache"
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    raylm.prepare("rwkv7-tiny", {"data.path": str(folder), "data.codec": "codec2", "data.cache_dir": str(cache)})
    timing = Timing(time.perf_counter() - wall_start, time.process_time() - cpu_start)
    shutil.rmtree(cache)
    return timing


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _encode_bare(clips: list[np.ndarray], _round: int) -> Timing:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    for samples in clips:
        coder = pycodec2.Codec2(700)
        for frame in np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES):
            coder.encode(frame)
    return Timing(time.perf_counter() - wall_start, time.process_time() - cpu_start)
