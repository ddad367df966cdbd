"""Preparing a data set: find it in the cache, or build it there.

A data set's folder in the cache is named by a hash of the settings that determine its shards, and of each file's path,
size and modification time. So a change to any of those prepares the data again, and nothing else does. On the hub, a
file's hash stands for its time, so a commit that leaves the corpus's files alone prepares nothing.

Only reading a corpus shows whether it holds chats, so their template cannot be part of that hash. If the folder turns
out to hold chats in another template, a second folder is used, whose hash includes the template.
"""

from dataclasses import asdict

from raylm.data import tokenizer
from raylm.data.build import doubts, example_sources, first_release
from raylm.data.build.builder import EXAMPLE_SETTINGS, DatasetBuilder, Mapper, shard_settings
from raylm.data.build.corpus import Corpus
from raylm.data.build.pins import without_commit
from raylm.data.dataset import FOLDER_NAME_DIGITS, MANIFEST, READING, VERSION, Dataset
from raylm.data.first_release_tokenizer import FirstReleaseTokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.storage import Place, digest, storage_root
from raylm.storage.lock import locked_in_turn
from raylm.terminal import say, warn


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
    if settings.tokenizer in ("bpe", "char"):
        return None
    if settings.tokenizer == "none":
        return tokenizer.of_ids(settings.vocab_size or 0)
    if settings.tokenizer == "byte":
        return tokenizer.of_bytes()
    if as_first_release:
        return FirstReleaseTokenizer.from_name(settings.tokenizer)
    return tokenizer.from_name(settings.tokenizer)


def _dataset_at_path(settings: DataSettings) -> Dataset | None:
    """The prepared data set that `data.path` names, or None if it names a corpus."""
    if not isinstance(settings.path, str):
        return None
    dataset = Dataset.at(Place.of(settings.path).pinned())
    if dataset is None:
        return None
    if settings.validation_path or settings.test_path:
        raise UserError(f"{dataset.place} is a prepared data set with its own splits. Give only data.path.")
    for key in EXAMPLE_SETTINGS:
        if getattr(settings, key) and getattr(settings, key) != dataset.manifest.get("settings", {}).get(key):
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
    cache = Place.of(settings.cache_dir) if settings.cache_dir else storage_root() / "cache"
    corpus = Corpus.find(settings, cache, as_first_release)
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
