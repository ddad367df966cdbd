"""Preparing a data set: find it in the cache, or build it there.

A data set's folder in the cache is named by a hash of the settings that determine its shards, and of each file's path,
size and modification time. So a change to any of those prepares the data again, and nothing else does. On the hub, a
file's hash stands for its time, so a commit that leaves the corpus's files alone prepares nothing.

Only reading a corpus shows whether it holds chats, so their template cannot be part of that hash. If the folder turns
out to hold chats in another template, a second folder is used, whose hash includes the template.
"""

from dataclasses import asdict

from raylm import codecs
from raylm.data import tokenizer
from raylm.data.build import doubts, example_sources, first_release
from raylm.data.build.builder import EXAMPLE_SETTINGS, SPEECH_SETTINGS, DatasetBuilder, shard_settings
from raylm.data.build.cache_root import cache_root
from raylm.data.build.corpus import Corpus
from raylm.data.build.pins import without_commit
from raylm.data.build.speech_corpus import SpeechCorpus
from raylm.data.dataset import FOLDER_NAME_DIGITS, MANIFEST, READING, VERSION, Dataset
from raylm.data.first_release_tokenizer import FirstReleaseTokenizer
from raylm.data.mapper import Mapper
from raylm.data.speech import transcripts
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.storage import Place, digest
from raylm.storage.lock import locked_in_turn
from raylm.terminal import say, warn
from raylm.vocabulary import CodecInfo


def prepare(
    settings: DataSettings,
    mapper: Mapper = map,
    model_tokenizer: Tokenizer | None = None,
    *,
    as_first_release: bool = False,
) -> Dataset:
    """The data set for these settings, which is built if the cache does not hold it intact.

    `mapper` runs the work units. `model_tokenizer` is that of an existing model, and overrides `settings.tokenizer`.
    """
    dataset = _dataset_at_path(settings)
    if dataset is not None:
        return dataset

    corpus, fixed_tokenizer, folder = _locate_in_cache(settings, model_tokenizer, as_first_release)
    dataset, is_new = _find_or_build(folder, corpus, fixed_tokenizer, mapper)
    other_folder = _folder_for_other_template(dataset, settings, fixed_tokenizer)
    if other_folder:
        dataset, is_new = _find_or_build(other_folder, corpus, fixed_tokenizer, mapper)
    return dataset if is_new else _reused(dataset, corpus)


def _find_or_build(
    folder: Place, corpus: Corpus, fixed_tokenizer: Tokenizer | None, mapper: Mapper
) -> tuple[Dataset, bool]:
    """The data set in this folder of the cache, and whether it had to be built."""
    dataset, _ = _check_cached(folder)
    if dataset is not None:
        return dataset, False

    with locked_in_turn(folder) as fence:
        # Another job may have built it while this one waited for the lock.
        dataset, damaged_file = _check_cached(folder)
        if dataset is not None:
            return dataset, False
        if damaged_file:
            warn(f"{folder / damaged_file} is damaged. Preparing the data again.")
            (folder / MANIFEST).remove()
        return DatasetBuilder(corpus, fence, mapper).build(fixed_tokenizer), True


def _folder_for_other_template(
    dataset: Dataset, settings: DataSettings, fixed_tokenizer: Tokenizer | None
) -> Place | None:
    """Where these settings' data set belongs, if `dataset` holds their chats in another template."""
    if dataset.chat_template is None:
        return None
    wanted = example_sources.chosen_template(settings, fixed_tokenizer)
    if wanted == dataset.chat_template:
        return None
    return dataset.place.parent / digest([dataset.place.name, asdict(wanted)])[:FOLDER_NAME_DIGITS]


def _reused(dataset: Dataset, corpus: Corpus) -> Dataset:
    """Repeat what was said when the data set was built, and list the files that are passed over now."""
    for note in dataset.manifest.get("notes", []):
        say(note)
    for warning in dataset.manifest.get("warnings", []):
        warn(warning)
    archives = tuple(f"{file.place.path}/" for file in corpus.archives)
    stored = dataset.manifest["passed_over"]
    in_archives = {path: reason for path, reason in stored.items() if Place.of(path).path.startswith(archives)}
    return Dataset(dataset.place, dataset.manifest | {"passed_over": corpus.passed_over | in_archives})


def find_prepared(settings: DataSettings, model_tokenizer: Tokenizer | None = None) -> Dataset | None:
    """The data set for these settings if it is prepared already. This builds nothing."""
    dataset = _dataset_at_path(settings)
    if dataset is not None:
        return dataset
    _, fixed_tokenizer, folder = _locate_in_cache(settings, model_tokenizer, as_first_release=False)
    dataset = Dataset.at(folder)
    other_folder = _folder_for_other_template(dataset, settings, fixed_tokenizer) if dataset else None
    return Dataset.at(other_folder) if other_folder else dataset


def tokenizer_for(settings: DataSettings, as_first_release: bool = False) -> Tokenizer | None:
    """The tokenizer that the settings name, or None if it has to be learned from the corpus."""
    if settings.codec:
        return transcripts.tokenizer_for(_codec_for(settings))
    if settings.tokenizer in ("bpe", "char"):
        return None
    if settings.tokenizer == "none":
        return tokenizer.of_ids(settings.vocab_size or 0)
    if settings.tokenizer == "byte":
        return tokenizer.of_bytes()
    if as_first_release:
        return FirstReleaseTokenizer.from_name(settings.tokenizer)
    return tokenizer.from_name(settings.tokenizer)


def _codec_for(settings: DataSettings) -> CodecInfo:
    assert settings.codec is not None
    if settings.codec == codecs.UNKNOWN:
        return codecs.unknown(size=(settings.vocab_size or 0) - 1)
    codec = codecs.describe(settings.codec)
    if settings.tokenizer == "none" and settings.vocab_size not in (None, codec.size + 1):
        raise UserError(
            f"data.vocab_size={settings.vocab_size} does not fit {codec.name}, which has {codec.size:,} ids and the "
            f"end id. Leave it out, or name the codec that made the ids in data.codec, or else data.codec=none."
        )
    return codec


def _speech_tokenizer(settings: DataSettings, model_tokenizer: Tokenizer | None) -> Tokenizer:
    """The codec's tokenizer. A model that it is meant for must have the same ids for speech."""
    codec = _codec_for(settings)
    if model_tokenizer is None:
        return transcripts.tokenizer_for(codec)

    vocabulary = model_tokenizer.vocabulary
    if vocabulary.codec and vocabulary.codec.name != codecs.UNKNOWN:
        if vocabulary.codec.fingerprint != codec.fingerprint:
            raise UserError(
                f"The model was trained on ids of {vocabulary.codec.name}, and data.codec={settings.codec} gives other "
                f"ids. Set data.codec={vocabulary.codec.name}, with the files that it had then."
            )
    elif vocabulary.is_text:
        raise UserError(f"The model reads text, and data.codec={settings.codec} is for speech. Use a model of speech.")
    elif vocabulary.end_id != codec.size:
        raise UserError(
            f"The model was trained on {vocabulary.end_id:,} token ids, and {codec.name} has {codec.size:,}. Name the "
            "codec that made them in data.codec."
        )
    return transcripts.tokenizer_for(codec)


def _dataset_at_path(settings: DataSettings) -> Dataset | None:
    """The prepared data set that `data.path` names, or None if it names a corpus."""
    if not isinstance(settings.path, str):
        return None
    dataset = Dataset.at(Place.of(settings.path).pinned())
    if dataset is None:
        return None
    if settings.validation_path or settings.test_path:
        raise UserError(f"{dataset.place} is a prepared data set with its own splits. Give only data.path.")
    prepared_with = dataset.manifest.get("settings", {})
    codec = dataset.vocabulary.codec
    for key in EXAMPLE_SETTINGS + SPEECH_SETTINGS:
        if getattr(settings, key) in (None, prepared_with.get(key)):
            continue
        if key != "codec" or codec is None or codec.fingerprint != _codec_for(settings).fingerprint:
            raise UserError(f"{dataset.place} was prepared without this data.{key}. Leave it out, or give the corpus.")
    damaged_file = dataset.first_damage()
    if damaged_file:
        raise dataset.damaged(damaged_file)
    return dataset


def _locate_in_cache(
    settings: DataSettings, model_tokenizer: Tokenizer | None, as_first_release: bool
) -> tuple[Corpus, Tokenizer | None, Place]:
    """The corpus, its tokenizer unless that has to be learned, and its data set's folder in the cache."""
    if not as_first_release:
        doubts.check_separators(settings)
    cache = cache_root(settings.cache_dir)
    model_codec = model_tokenizer.vocabulary.codec if model_tokenizer else None
    if model_codec and not settings.codec:
        vocab_size = model_codec.size + 1 if model_codec.name == codecs.UNKNOWN else None
        settings = settings.model_copy(update={"codec": model_codec.name, "vocab_size": vocab_size})

    corpus = (SpeechCorpus if settings.codec else Corpus).find(settings, cache, as_first_release)
    if settings.codec:
        fixed_tokenizer: Tokenizer | None = _speech_tokenizer(settings, model_tokenizer)
    else:
        fixed_tokenizer = model_tokenizer or tokenizer_for(settings, as_first_release)
    if fixed_tokenizer and as_first_release:
        fixed_tokenizer = FirstReleaseTokenizer(
            fixed_tokenizer.definition, fixed_tokenizer.vocabulary, fixed_tokenizer.revision
        )
    return corpus, fixed_tokenizer, cache / _cache_key(corpus, fixed_tokenizer)[:FOLDER_NAME_DIGITS]


def _cache_key(corpus: Corpus, fixed_tokenizer: Tokenizer | None) -> str:
    settings = shard_settings(corpus.settings)
    if fixed_tokenizer is not None:
        # Such a tokenizer counts by its content, not by its name or by the settings for learning one.
        settings.update(tokenizer=fixed_tokenizer.hash, vocab_size=None, tokenizer_sample=None)
        if fixed_tokenizer.vocabulary.codec:
            settings["codec"] = asdict(fixed_tokenizer.vocabulary.codec)
    file_stamps = [(without_commit(file.place), file.size, file.modified) for file in corpus.all_files]
    if corpus.as_first_release:
        return digest([VERSION, first_release.key_settings(settings), file_stamps])

    # A changed card can move files between splits, and a changed tokenizer_config.json can name another end token.
    split_sizes = {
        source: {split: len(part) for split, part in files.items()} for source, files in corpus.files.items()
    }
    end_id = fixed_tokenizer.vocabulary.end_id if fixed_tokenizer else None
    return digest([VERSION, READING, settings, file_stamps, split_sizes, end_id])


def _check_cached(folder: Place) -> tuple[Dataset | None, str | None]:
    """Return the data set if it is intact, and otherwise the name of a damaged file. If it is absent, both are None."""
    try:
        dataset = Dataset.at(folder)
        damaged_file = dataset.first_damage() if dataset else None
    except UserError:
        # The format's version is part of the cache key, so this can only be a manifest that is not valid JSON.
        return None, MANIFEST
    if damaged_file:
        return None, damaged_file
    return dataset, None
