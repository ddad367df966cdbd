"""Reading a corpus of examples before its model is fetched, so that a malformed record is reported at once.

The model's tokenizer is not known yet. So only what is wrong under every tokenizer and template is found here.
"""

from collections import Counter
from dataclasses import replace

from raylm.data import tokenizer
from raylm.data.build.builder import LOCAL_SURVEY_BYTES
from raylm.data.build.cache_root import cache_root
from raylm.data.build.corpus import Corpus
from raylm.data.dataset import Dataset
from raylm.data.read import documents
from raylm.data.read.inputs import TokenIds
from raylm.errors import UserError
from raylm.settings.config import MAX_VOCAB_SIZE, DataSettings
from raylm.storage import Place

ANY_TOKEN_IDS = TokenIds(vocab_size=MAX_VOCAB_SIZE, end_id=MAX_VOCAB_SIZE - 1)


def check_examples(settings: DataSettings) -> None:
    """Raise for the first malformed record of a small corpus on this machine. Preparing checks any other."""
    sources = settings.sources().values()
    paths = [path for source in sources for path in ([source.path] if isinstance(source.path, str) else source.path)]
    places = [Place.of(path) for path in paths]
    if not places or settings.codec or settings.bad_records == "skip" or not all(place.is_local for place in places):
        return
    if any(Dataset.at(place) for place in places):
        return

    cache = cache_root(settings.cache_dir)
    try:
        corpus = Corpus.find(settings.model_copy(update={"chat_template": None}), cache)
    except UserError:  # This is no fault of a record. Preparing reports it, after any mistake in the model's name.
        return
    if corpus.archives or corpus.size > LOCAL_SURVEY_BYTES:
        return
    for unit in corpus.units(tokenizer.of_bytes()):
        if unit.reading.reads_examples:
            reading = replace(unit.reading, takes_text=settings.tokenizer != "none", token_ids=ANY_TOKEN_IDS)
            for _ in documents.read(replace(unit, reading=reading), Counter()):
                pass
