"""Writes a data set of speech: `python -m tests.stored.write_recordings FOLDER`.

Its corpus is token ids, since Codec 2 rounds differently on different processors.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import raylm
from raylm import codecs
from tests.recordings import WORDS, voice


def write_sample():
    codec = codecs.load(codecs.describe("codec2"))
    with open("tokens.jsonl", "w") as file:
        for number, word in enumerate(WORDS):
            ids = codec.encode(voice(number)).tolist()
            print(json.dumps({"audio_token": ids, "text": word, "speaker": "Ann" if number % 2 else "Bo"}), file=file)

    settings = ["data.codec=codec2", "data.prompt_field=[speaker,text]", "data.validation_fraction=0"]
    dataset = raylm.prepare("rwkv7-tiny", "data.path=tokens.jsonl", "data.cache_dir=cache", *settings)
    shutil.copytree(dataset.path, "dataset", ignore=shutil.ignore_patterns(".*", "lock*"))
    manifest = Path("dataset/manifest.json")
    manifest.write_text(manifest.read_text().replace(os.getcwd(), "/example"))
    shutil.rmtree("cache")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_sample()
