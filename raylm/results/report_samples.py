"""The samples that the report shows. Those of speech are decoded here, so that the page can play them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from raylm import codecs
from raylm.errors import RaylmError
from raylm.results.run_summary import RunSummary
from raylm.results.speech import data_uri
from raylm.vocabulary import CodecInfo

MAX_RUNS_WITH_ALL_SAMPLES = 2  # With more runs, each shows only its last sample.


def shown_samples(runs: Sequence[RunSummary]) -> dict[RunSummary, list[dict[str, Any]]]:
    """Each run's records. One of speech gains "sound", or "problem" if it cannot be decoded on this machine."""
    load_codec = cache(codecs.load)

    def with_sound(record: dict[str, Any]) -> dict[str, Any]:
        shown = {key: record.get(key) for key in ("step", "text")}
        if "speech" not in record:
            return shown
        try:
            codec = load_codec(TypeAdapter(CodecInfo).validate_python(record["codec"]))
            return shown | {"sound": data_uri(codec.decode(record["speech"]), codec.sample_rate)}
        except RaylmError as error:
            return shown | {"problem": f"It cannot be played. {error}"}
        except (KeyError, TypeError, ValueError):
            return shown | {"problem": "It cannot be played, since its record in samples.jsonl is damaged."}

    first = 0 if len(runs) <= MAX_RUNS_WITH_ALL_SAMPLES else -1
    return {run: [with_sound(record) for record in run.samples[first:]] for run in runs}
