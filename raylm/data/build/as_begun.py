"""Giving a run or a model of release 0.1.0 the data that it began with, even if that release misread the corpus."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from raylm.data.build import prepare
from raylm.data.build.builder import LOCAL_SURVEY_BYTES
from raylm.data.dataset import Dataset
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.terminal import quiet, say, warn


def identities_of_model(provenance: dict[str, Any]) -> set[str]:
    """The identity of a model's data, if the first release prepared that."""
    data = provenance["data"]
    return {data["identity"]} if data.get("reading", 1) == 1 else set()


def prepare_as_begun(
    settings: DataSettings, mapper: prepare.Mapper, tokenizer: Tokenizer | None, identities: Collection[str]
) -> Dataset:
    """The first release's data set if it has one of these identities, and otherwise today's."""

    def prepare_today() -> Dataset:
        return prepare.prepare(settings, mapper, tokenizer)

    if identities:
        with suppress(UserError):  # The corpus has changed since. Today's rules will say what is wrong with it.
            earlier = prepare.prepare(settings, mapper, tokenizer, as_first_release=True)
            if earlier.identity in identities:
                say_if_misread(earlier, prepare_today)
                return earlier
    return prepare_today()


def say_if_misread(earlier: Dataset, prepare_today: Callable[[], Dataset]) -> None:
    """A small corpus is prepared again to find out. For a large one, that would cost more than the answer is worth."""
    kept = "This goes on with the data that it began with, as raylm 0.1.0 read it"
    if sum(source["bytes"] for source in earlier.manifest["sources"]) > LOCAL_SURVEY_BYTES:
        say(f"{kept}. To see how a new run would read the corpus, run `raylm prepare` with the same settings.")
        return
    try:
        with quiet():
            if prepare_today().identity == earlier.identity:
                return
        today = "reads it differently"
    except UserError:
        today = "refuses it with these settings"
    warn(
        f"{kept}. That release misread some corpora, and today's {today}: `raylm prepare` with the same settings "
        "shows how. To train on the corpus as it is read now, choose a new run.dir."
    )
