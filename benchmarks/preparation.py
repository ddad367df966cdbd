"""Compares `raylm prepare` with datatrove on 1 GB of JSON Lines, and shows how its time and memory grow with the input.

The benchmark fails unless both produce the same token ids.
"""

import gzip
import hashlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import Bench, FinishedCommand, alternate, run_python, run_raylm, show, show_ratio
from raylm.data import shards
from raylm.storage import Place, hub


class InputSize(NamedTuple):
    files: int
    total_bytes: int


class Result(NamedTuple):
    command: FinishedCommand
    token_hash: str | None  # Only for the input that datatrove gets too.


CORES = os.cpu_count() or 1
INPUTS = {
    "1,000 files": InputSize(files=1000, total_bytes=10**7),
    "10,000 files": InputSize(files=10_000, total_bytes=10**8),
    # datatrove never splits a file, so it needs one for each core.
    "100 MB": InputSize(files=CORES, total_bytes=10**8),
    "1 GB": InputSize(files=CORES, total_bytes=10**9),
}
COMPARED_INPUT = "1 GB"
TENTH_OF = {"1 GB": "100 MB", "10,000 files": "1,000 files"}
MAX_DOCUMENT_CHARACTERS = 4000


def run(bench: Bench) -> None:
    tokenizer_folder, _ = hub.download("openai-community/gpt2", "tokenizer.json")
    tokenizer = tokenizer_folder / "tokenizer.json"
    for name, size in INPUTS.items():
        write_input(bench.folder / name, endless_json_lines(bench), size)

    variants = {name: partial(_prepare_with_raylm, bench, tokenizer, name) for name in INPUTS}
    variants["datatrove"] = partial(_prepare_with_datatrove, bench, tokenizer)
    results = alternate(variants, bench.repeats)

    token_hashes = {result.token_hash for result in results[COMPARED_INPUT] + results["datatrove"]}
    if len(token_hashes) != 1:
        sys.exit("raylm and datatrove produced different token ids.")

    seconds = {}
    megabytes = {}
    for name, rounds in results.items():
        seconds[name] = [result.command.seconds for result in rounds]
        megabytes[name] = [result.command.peak_bytes / 1e6 for result in rounds]
        show(f"{name}: seconds", seconds[name])
    show_ratio("Times as fast as datatrove, with the same token ids", seconds["datatrove"], seconds[COMPARED_INPUT])
    for large, small in TENTH_OF.items():
        show_ratio(f"{large} against {small}: time", seconds[large], seconds[small])
        show(f"{large}: peak MB", megabytes[large], ",.0f")
        show_ratio(f"{large} against {small}: peak memory", megabytes[large], megabytes[small])


def _prepare_with_raylm(bench: Bench, tokenizer: Path, input_name: str, round_number: int) -> Result:
    settings = [f"data.path={bench.folder / input_name}", f"data.tokenizer={tokenizer}", "data.validation_fraction=0"]
    command = run_raylm("prepare", *settings, "--json", measure_memory=True)

    token_hash = None
    if input_name == COMPARED_INPUT:
        dataset_folder = Path(json.loads(command.output)["path"])
        files = sorted((dataset_folder / "train").iterdir())
        token_hash = _hash(shards.read(Place.of(file)).tokens for file in files)

    shutil.rmtree(bench.folder / "cache")  # Otherwise the next round would have nothing to do.
    return Result(command, token_hash)


def _prepare_with_datatrove(bench: Bench, tokenizer: Path, round_number: int) -> Result:
    out = bench.folder / f"datatrove-{round_number}"
    command = run_python("-m", "benchmarks.datatrove_baseline", bench.folder / COMPARED_INPUT, tokenizer, out, CORES)
    files = sorted(out.glob("*.ds"))
    return Result(command, _hash(np.fromfile(file, np.uint16) for file in files))


def endless_json_lines(bench: Bench) -> Iterator[bytes]:
    """Cut speeches and stories into documents, and repeat them forever. A leading number makes each one unique."""
    documents = []
    for name in ("sotu/sotu.jsonl.gz", "tinystories/stories.jsonl.gz"):
        for line in gzip.decompress(bench.corpus(name).read_bytes()).splitlines():
            text = json.loads(line)["text"]
            for start in range(0, len(text), MAX_DOCUMENT_CHARACTERS):
                documents.append(text[start : start + MAX_DOCUMENT_CHARACTERS])

    for number, document in enumerate(itertools.cycle(documents)):
        line_text = json.dumps({"text": f"{number} {document}"})
        yield f"{line_text}\n".encode()


def write_input(folder: Path, lines: Iterator[bytes], size: InputSize) -> None:
    folder.mkdir()
    bytes_per_file = size.total_bytes // size.files
    for number in range(size.files):
        with (folder / f"{number:05}.jsonl").open("wb") as file:
            while file.tell() < bytes_per_file:
                file.write(next(lines))


def _hash(arrays: Iterable[np.ndarray]) -> str:
    """Hash the arrays end to end, so that it does not matter how the token ids are split into files."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()
