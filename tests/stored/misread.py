"""Corpora that release 0.1.0 misread. Run with that release, this prints misread.json: each data set's identity."""

import gzip
import json
from pathlib import Path

ROWS = "".join(f'{{"text": "row {number}"}}\n' for number in range(9)).encode()
SKIP = {"bad_records": "skip"}

# For each, its files and its `data` settings.
CORPORA = {
    "clean": ({"a.jsonl": ROWS, "b.csv": b"id,text\r\n1,a\r\n", "c.txt": b"a\rb"}, {}),
    "splits": ({"train.jsonl": ROWS, "test.jsonl": ROWS.upper()}, {}),
    "unfinished parts": ({"part-0.jsonl": ROWS, "_temporary/part-0.jsonl": ROWS}, {}),
    "archive passed over": ({"a.jsonl": ROWS, "b.zip": b"PK", "c.bin": b"\1\0"}, {}),
    "bare quotes": ({"a.tsv": b'id\ttext\n1\t"one\n2\ttwo\n3\tthree"\n4\tfour and more\n'}, {}),
    "row as header": ({"a.csv": b"id,type\n1,text\n2,image\n"}, {}),
    "near miss": ({"a.txt": b"Airlines sell outlines."}, {"separator": "lines"}),
    "CR": ({"a.txt": b"one\rtwo\r"}, {"separator": "line"}),
    "field ignored": ({"a.txt.gz": gzip.compress(b'{"body": "a"}')}, {"field": "body"}),
    "bad byte": ({"a.txt": b"word " * 400 + b"\xff", "b.txt": b"sound"}, SKIP),
    "lists": ({"a.jsonl": ROWS + b'{"text": ["a", "b"]}'}, SKIP),
    "end ids": ({"a.jsonl": b"[1, 2]\n[3, 9]"}, SKIP | {"tokenizer": "none", "vocab_size": 10}),
}


def write_corpus(name):
    """Write a corpus into the working directory, and return the settings that read it."""
    files, settings = CORPORA[name]
    for path, content in files.items():
        Path(name, path).parent.mkdir(parents=True, exist_ok=True)
        Path(name, path).write_bytes(content)
    data = {"path": name, "tokenizer": "byte", "validation_fraction": 0} | settings
    return {f"data.{key}": value for key, value in data.items()}


if __name__ == "__main__":
    import raylm

    print(json.dumps({name: raylm.prepare("gpt-tiny", write_corpus(name)).identity for name in CORPORA}, indent=2))
