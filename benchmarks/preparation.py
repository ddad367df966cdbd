"""`raylm prepare` against datatrove on 1 GB of JSON Lines, and how its time and memory grow with the input."""

import gzip
import hashlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import Bench, Finished, alternate, execute, show, show_ratio
from raylm.data import shards
from raylm.storage import Place, hub

DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, tokenizer, out, cores = sys.argv[1:]
    tokenize = DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([JsonlReader(corpus), tokenize], tasks=int(cores), logging_dir=f"{out}-logs").run()
"""


def run(bench: Bench) -> None:
    folder, cores = bench.folder, os.cpu_count() or 1
    tokenizer = hub.download("openai-community/gpt2", "tokenizer.json")[0] / "tokenizer.json"
    # datatrove never splits a file, so it gets one for each core.
    inputs = {
        "1 GB": (cores, 10**9),
        "100 MB": (cores, 10**8),
        "10,000 files": (10**4, 10**8),
        "1,000 files": (1000, 10**7),
    }
    for name, (files, size) in inputs.items():
        _write(folder / name, _lines(bench), files, size // files)
    (folder / "theirs.py").write_text(DATATROVE)
    hashes = set()

    def ours(name: str) -> Finished:
        settings = [f"data.path={folder / name}", f"data.tokenizer={tokenizer}", "data.validation_fraction=0"]
        finished = execute("-m", "raylm", "prepare", *settings, "--json", weigh=True)
        if name == "1 GB":
            files = sorted(Path(json.loads(finished.output)["path"], "train").iterdir())
            hashes.add(_hash(shards.read(Place.of(file)).tokens for file in files))
        shutil.rmtree(folder / "cache")
        return finished

    def theirs(number: int) -> Finished:
        finished = execute(folder / "theirs.py", folder / "1 GB", tokenizer, folder / f"out-{number}", cores)
        hashes.add(_hash(np.fromfile(file, np.uint16) for file in sorted(folder.glob(f"out-{number}/*.ds"))))
        return finished

    variants = {name: lambda _, name=name: ours(name) for name in reversed(inputs)} | {"datatrove": theirs}
    results = alternate(variants, bench.repeats)
    if len(hashes) != 1:
        sys.exit("raylm and datatrove gave different ids.")
    seconds = {name: [it.seconds for it in rounds] for name, rounds in results.items()}
    memory = {name: [it.peak_bytes / 1e6 for it in rounds] for name, rounds in results.items()}
    for name in results:
        show(f"{name}: seconds", seconds[name])
    show_ratio("Times as fast as datatrove, with the same ids", seconds["datatrove"], seconds["1 GB"])
    for large, small in (("1 GB", "100 MB"), ("10,000 files", "1,000 files")):
        show_ratio(f"{large} against {small}: time", seconds[large], seconds[small])
        show(f"{large}: peak MB", memory[large], ",.0f")
        show_ratio(f"{large} against {small}: peak memory", memory[large], memory[small])


def _lines(bench: Bench) -> Iterator[bytes]:
    """Speeches and stories in documents of up to 4,000 characters, over and over, each numbered."""
    texts = []
    for name in ("sotu/sotu.jsonl.gz", "tinystories/stories.jsonl.gz"):
        for line in gzip.decompress(bench.corpus(name).read_bytes()).splitlines():
            text = json.loads(line)["text"]
            texts += [json.dumps(text[start : start + 4000])[1:].encode() for start in range(0, len(text), 4000)]
    return (b'{"text": "%d %s}\n' % pair for pair in enumerate(itertools.cycle(texts)))


def _write(folder: Path, lines: Iterator[bytes], files: int, size: int) -> None:
    folder.mkdir()
    for number in range(files):
        with (folder / f"{number:05}.jsonl").open("wb") as file:
            while file.tell() < size:
                file.write(next(lines))


def _hash(arrays: Iterable[np.ndarray]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(array)
    return hashed.hexdigest()
