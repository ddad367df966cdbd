"""Times the whole `raylm prepare` command on 1 GB, for three forms of tokenizer and three forms of file.

The baseline is `tokenizers` alone, on all cores and on texts that are already in memory. It gets the first tenth of the
documents, and its time is scaled up. The benchmark fails unless raylm gives those documents the same token ids.
"""

import csv
import gzip
import itertools
import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from benchmarks.measure import Bench, alternate, run_raylm, show, show_ratio
from benchmarks.preparation import InputSize, endless_json_lines, write_input
from raylm.data import shards
from raylm.storage import Place, hub

INPUT_BYTES = 10**9
BASELINE_SCALE = 10
BASELINE_BATCH = 1000
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


class Result(NamedTuple):
    seconds: float
    ids: np.ndarray  # Of the baseline's documents, without end ids.


def run(bench: Bench) -> None:
    gpt2 = _download("openai-community/gpt2")
    forms = {"GPT-2": gpt2, "SmolLM2": _download("HuggingFaceTB/SmolLM2-135M"), "Llama 3": _llama3_form(gpt2, bench)}
    write_input(bench.folder / "input", endless_json_lines(bench), InputSize(files=1, total_bytes=INPUT_BYTES))
    (plain,) = (bench.folder / "input").iterdir()
    other_files = {"gzip": _as_gzip(plain), "CSV": _as_csv(plain)}
    with plain.open() as lines:
        count = sum(1 for _ in lines) // BASELINE_SCALE
        lines.seek(0)
        texts = [json.loads(line)["text"] for line in itertools.islice(lines, count)]

    variants = {}
    for name, tokenizer in forms.items():
        variants[name] = partial(_prepare, bench, plain, tokenizer, count)
        variants[f"{name}, tokenizers"] = partial(_encode_bare, texts, tokenizer)
    for name, file in other_files.items():
        variants[name] = partial(_prepare, bench, file, gpt2, count)
    results = alternate(variants, bench.repeats)
    seconds = {name: [result.seconds for result in rounds] for name, rounds in results.items()}

    comparisons = {name: f"{name}, tokenizers" for name in forms} | dict.fromkeys(other_files, "GPT-2")
    for name, baseline in comparisons.items():
        if not np.array_equal(results[name][0].ids, results[baseline][0].ids):
            sys.exit(f"{name} and {baseline} produced different token ids.")
        show(f"{name}: seconds", seconds[name])
        show_ratio(f"{name}: speed against {baseline}", seconds[baseline], seconds[name])


def _prepare(bench: Bench, file: Path, tokenizer: Path, document_count: int, round_number: int) -> Result:
    settings = [f"data.path={file}", f"data.tokenizer={tokenizer}", "data.validation_fraction=0"]
    command = run_raylm("prepare", *settings, "--json")
    summary = json.loads(command.output)

    parts = []
    for shard_file in sorted(Path(summary["path"], "train").iterdir()):
        shard = shards.read(Place.of(shard_file))
        taken = min(document_count, len(shard.offsets) - 1)
        document_count -= taken
        tokens = shard.tokens[: shard.offsets[taken]]
        parts.append(tokens[tokens != summary["end_id"]])
    shutil.rmtree(bench.folder / "cache")  # Otherwise the next round would have nothing to do.
    return Result(command.seconds, np.concatenate(parts))


def _encode_bare(texts: list[str], tokenizer: Path, round_number: int) -> Result:
    backend = tokenizers.Tokenizer.from_file(str(tokenizer))
    parts = []
    seconds = 0.0
    for start in range(0, len(texts), BASELINE_BATCH):
        started_at = time.perf_counter()
        encodings = backend.encode_batch_fast(texts[start : start + BASELINE_BATCH], add_special_tokens=False)
        seconds += time.perf_counter() - started_at
        parts += [np.array(encoding.ids, np.uint32) for encoding in encodings]
    return Result(seconds * BASELINE_SCALE, np.concatenate(parts))


def _download(name: str) -> Path:
    folder, _ = hub.download(name, "tokenizer.json")
    return folder / "tokenizer.json"


def _llama3_form(gpt2: Path, bench: Bench) -> Path:
    """GPT-2's vocabulary with Llama 3's pattern, its `ignore_merges`, and a merge for each way to split a token.

    Llama 3's own tokenizer is gated.
    """
    spec = json.loads(tokenizers.Tokenizer.from_file(str(gpt2)).to_str())
    split = {"type": "Split", "pattern": {"Regex": LLAMA3_PATTERN}, "behavior": "Isolated", "invert": False}
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, spec["pre_tokenizer"] | {"use_regex": False}]}
    vocab = spec["model"]["vocab"]
    pairs = ((token[:cut], token[cut:]) for token in sorted(vocab, key=vocab.get) for cut in range(1, len(token)))
    spec["model"].update(ignore_merges=True, merges=[pair for pair in pairs if pair[0] in vocab and pair[1] in vocab])
    file = bench.folder / "llama3.json"
    file.write_text(json.dumps(spec))
    return file


def _as_gzip(plain: Path) -> Path:
    file = plain.with_suffix(".jsonl.gz")
    with plain.open("rb") as source, gzip.open(file, "wb", compresslevel=3) as sink:
        shutil.copyfileobj(source, sink)
    return file


def _as_csv(plain: Path) -> Path:
    file = plain.with_suffix(".csv")
    with plain.open() as lines, file.open("w", newline="") as sink:
        writer = csv.writer(sink, lineterminator="\n")
        writer.writerow(["source", "text"])
        writer.writerows(["web", json.loads(line)["text"]] for line in lines)
    return file
