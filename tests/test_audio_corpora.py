"""Recordings as people keep them all give the same data set, and one that cannot be used is named."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raylm
from raylm import codecs
from raylm.codecs import audio
from raylm.data import tokenizer
from raylm.data.build import speech_stage
from raylm.data.build.prepare import prepare
from raylm.data.speech import coding, transcripts
from raylm.errors import UserError
from raylm.settings.config import DataSettings
from raylm.storage import Place
from tests.recordings import WORDS, audio_file, voice, write, write_audio_folder, write_clips
from tests.support import ROOT, prepared

END = 1104
FIRST_TEXT_ID = 1105
VOCABULARY = transcripts.vocabulary_for(codecs.describe("codec2"))


def speech(path, **settings):
    return prepared(path, **{"tokenizer": "bpe", "codec": "codec2"} | settings)


def ids_of(number):
    return codecs.load(VOCABULARY.codec).encode(*audio.parse(audio_file(voice(number)))).tolist()


def rows(dataset, split="train"):
    files = sorted(Path(dataset.path, split).glob("*.arrow"))
    return [row for file in files for row in pa.ipc.open_file(file).read_all().to_pylist()]


def prompts(dataset, split="train"):
    return [transcripts.prompt_text(row["tokens"], VOCABULARY) for row in rows(dataset, split)]


def test_text_is_read_in_the_original_table_and_then_speech_is_scored():
    dataset = speech(write_audio_folder("clips"))
    one = [FIRST_TEXT_ID + index for index in (37, 14, 13, 4, 38)]
    assert rows(dataset)[1] == {"tokens": [*one, *ids_of(1), END], "scored": [0] * 5 + [1] * 21}
    assert dataset.manifest["version"] == 3 and dataset.vocabulary == VOCABULARY and not dataset.manifest["warnings"]
    assert sorted(path.name for path in Path(dataset.path).iterdir() if path.is_dir()) == ["train"]

    table = [token - FIRST_TEXT_ID for token in transcripts.prompt_ids("Z09 .-”e\u0301&ß", VOCABULARY)]
    assert table == [37, 25, 26, 35, 39, 40, 46, 47, 63, 64, 36, 38]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=1)
    return path


def as_spreadsheet():
    write_clips("c/my clips")
    lines = "".join(f"{word.upper()};my clips\\{number}.wav\r\n\r\n" for number, word in enumerate(WORDS))
    write("c/metadata.csv", "\ufeffText;File_Name\r\n" + lines)


def as_json_lines_with_flac():
    for number in range(4):
        samples = audio.to_int16(audio.parse(audio_file(voice(number))).samples)
        write(f"c/e\u0301{number}.FLAC", audio_file(np.stack([samples, samples], axis=1), format="FLAC"))
    records = [{"file_name": f"./é{number}.FLAC", "transcription": word} for number, word in enumerate(WORDS)]
    write("c/metadata.jsonl.gz", gzip.compress(json_lines(records).encode()))


def as_lj_speech():
    write_clips("c/wavs", name="LJ001-000{}.wav")
    write("c/metadata.csv", 'LJ001-0000|"0|zero\nLJ001-0001|1"|one\nLJ001-0002|two|\nLJ001-0003|3, 4|three\n')
    write("c/README", "LJ Speech")


def as_named_table():
    return write_audio_folder("c") + "/metadata.csv"


def as_tar():
    return shutil.make_archive("packed", "gztar", ".", write_audio_folder("clips"))


def as_zip_beside_its_table():
    write_audio_folder("clips")
    Path("c").mkdir()
    shutil.move("clips/metadata.csv", "c")
    shutil.make_archive("c/clips", "zip", "clips")


def as_zip_from_macos():
    """Its names are UTF-8, but lack the flag that says so."""
    write_clips("clips", name="XX{}.wav")
    write("clips/metadata.csv", "file_name,text\n" + "".join(f"é{n}.wav,{word}\n" for n, word in enumerate(WORDS)))
    content = Path(shutil.make_archive("packed", "zip", ".", "clips")).read_bytes()
    write("c/clips.zip", content.replace(b"clips/XX", "clips/é".encode()))


def as_parquet():
    cells = [{"bytes": audio_file(voice(number)), "path": f"{number}.wav"} for number in range(4)]
    table("c/data/train-00000-of-00001.parquet", audio=cells, text=WORDS)


def as_parquet_of_samples():
    arrays = [audio.parse(audio_file(voice(number))).samples.tolist() for number in range(4)]
    table("c/a.parquet", audio=[{"array": array, "sampling_rate": 8000} for array in arrays], sentence=WORDS)


def as_parquet_of_paths():
    write_clips("c")
    table("c/a.parquet", audio=[{"bytes": None, "path": f"{number}.wav"} for number in range(4)], text=WORDS)


def as_token_ids():
    tokens = [ids_of(number) for number in range(4)]
    return table("a.parquet", file_name=WORDS, audio_token=tokens, text_original=list("0123"), text_normalized=WORDS)


def as_spelled_token_ids():
    write("c/a.csv", "audio_token,text\n" + "".join(f'"{[*ids_of(n), END]}",{WORDS[n]}\n' for n in range(4)))


@pytest.mark.parametrize(
    "save",
    [
        as_spreadsheet,
        as_json_lines_with_flac,
        as_lj_speech,
        as_named_table,
        as_tar,
        as_zip_beside_its_table,
        as_zip_from_macos,
        as_parquet,
        as_parquet_of_samples,
        as_parquet_of_paths,
        as_token_ids,
        as_spelled_token_ids,
    ],
)
def test_every_layout_gives_the_same_data_in_tasks_of_any_size(save, monkeypatch):
    expected = speech(write_audio_folder("clean"))
    monkeypatch.setattr(speech_stage, "TASK_BYTES", 4000)
    dataset = speech(save() or "c")
    assert rows(dataset) == rows(expected) and dataset.identity == expected.identity


def test_recordings_in_an_object_store(s3):
    expected = speech(write_audio_folder("clips"))
    folder = Place.of(s3("recordings"))
    for file in Path("clips").iterdir():
        (folder / file.name).write(file.read_bytes())
    assert speech(str(folder)).identity == expected.identity
    assert speech(str(folder / "metadata.csv"), cache_dir=s3("coded")).identity == expected.identity


def test_recordings_without_text_are_documents():
    write_clips("plain")
    write_audio_folder("clips")
    dataset = speech("plain")
    assert rows(dataset) == [{"tokens": [*ids_of(number), END]} for number in range(4)]
    assert speech("clips", transcripts=False).identity == speech("clips/*.wav").identity == dataset.identity
    for settings in ({"transcripts": True}, {"prompt_field": "text"}, {"validation_path": "clips"}):
        with pytest.raises(UserError, match="comes without transcripts"):
            speech("plain", **settings)

    mixed = speech(None, mixture={"plain": {"path": "plain"}, "read": {"path": "clips"}})
    assert mixed.example_kinds == {"read": "pairs"} and mixed.sources == ["plain", "read"]


def test_further_fields_join_the_prompt_and_unknown_characters_are_named():
    dataset = speech(write_audio_folder("clips"), prompt_field=["speaker", "text"])
    assert prompts(dataset)[:2] == ["bo\nzero", "ann\none"]
    assert dataset.manifest["prompt_fields"] == {"": ["speaker", "text"]}

    table("a.parquet", codes=[ids_of(0)], who=[19], words=["Grüße\naus Köln"])
    dataset = speech("a.parquet", field="codes", prompt_field=["who", "words"])
    assert prompts(dataset) == ["19\ngrü\ufffde aus k\ufffdln"]
    assert dataset.manifest["counts"] == {"unknown tokens": 2} and "ß ö" in dataset.manifest["warnings"][0]


def as_split_folders():
    write_audio_folder("c/train", [0, 1, 2])
    write_audio_folder("c/test", [3])


def as_one_table_over_split_folders():
    write_clips("c/train", [0, 1, 2])
    write_clips("c/test", [3])
    write("c/metadata.csv", "file_name,text\ntrain/0.wav,zero\ntest/3.wav,three\ntrain/1.wav,one\ntrain/2.wav,two\n")


def as_tables_named_for_splits():
    write_clips("c/clips")
    write("c/train.tsv", "path\tsentence\n0.wav\tzero\n1.wav\tone\n2.wav\ttwo\n3.wav\tthree\n")
    write("c/test.tsv", "path\tsentence\n3.wav\tthree\n")


@pytest.mark.parametrize("save", [as_split_folders, as_one_table_over_split_folders, as_tables_named_for_splits])
def test_a_test_split_is_not_trained_on(save):
    save()
    dataset = speech("c")
    assert (prompts(dataset), prompts(dataset, "test")) == (WORDS[:3], ["three"])
    assert not dataset.manifest["passed_over"]


@pytest.mark.parametrize("with_text", [None, False])
def test_whole_clips_are_held_out_and_all_words_are_trained_on(with_text):
    dataset = speech(write_audio_folder("clips", range(12)), validation_fraction=0.17, transcripts=with_text)
    assert [len(rows(dataset, split)) for split in ("train", "validation")] == [10, 2]
    assert set(prompts(dataset)) == ({""} if with_text is False else set(WORDS)) and not dataset.manifest["warnings"]


WAV = audio_file(voice(1))
FLAC = audio_file(voice(1, seconds=2), format="FLAC")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "missing"),
        (b"", "empty"),
        (audio_file(np.zeros(0)), "empty"),
        (WAV[:-500], "cut off"),
        (WAV[:44], "cut off"),
        (WAV[:20], "damaged"),
        (WAV[:24] + (1).to_bytes(4, "little") + WAV[28:], "sample rate is 1"),
        (FLAC[: len(FLAC) // 2], "cut off"),
        (FLAC[:2000] + bytes(200) + FLAC[2200:], "damaged"),
        (b"<html>Not found</html>", "damaged"),
        (audio_file(np.array([0.0, np.nan]), subtype="FLOAT"), "not finite"),
    ],
    ids=range(11),
)
def test_a_bad_clip_is_named_or_skipped_and_counted(content, problem):
    write_audio_folder("clips")
    Path("clips/1.wav").unlink()
    if content is not None:
        write("clips/1.wav", content)
    with pytest.raises(UserError, match=rf"metadata.csv, line 3: the clip \S*1.wav is .*{problem}.*bad_records=skip"):
        speech("clips")

    dataset = speech("clips", bad_records="skip")
    assert prompts(dataset) == ["zero", "two", "three"]
    assert list(dataset.manifest["counts"].values()) == [1]
    assert "1.wav" in dataset.manifest["skipped"][0] and "1.wav" in dataset.manifest["warnings"][0]


def test_samples_that_are_wider_integers_are_not_clipped():
    table("c/a.parquet", audio=[{"array": [0, 2**20] * 800, "sampling_rate": 8000}], text=["zero"])
    with pytest.raises(UserError, match="more than 16 bits"):
        speech("c")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("../secret.wav,a,b", "lies outside"),
        ("{folder}/secret.wav,a,b", "lies outside"),
        ("wavs/../../secret,a,b", "lies outside"),
        ("file://{folder}/secret.wav,a,b", "lies outside"),
        ("metadata.csv,a,b", "ends in none of .wav"),
        (",a,b", "does not name a clip"),
        ("0.wav, ,b", "the field 'text' of 0.wav is empty"),
        ("0.wav,a,b,c", "the row has 4 cells"),
    ],
)
def test_a_bad_row_is_named(row, message):
    write_audio_folder("clips")
    write("secret.wav", WAV)
    with open("clips/metadata.csv", "a") as file:
        print(row.format(folder=Path.cwd()), file=file)
    with pytest.raises(UserError, match=f"line 6: .*{message}"):
        speech("clips")
    assert prompts(speech("clips", bad_records="skip")) == WORDS


def test_unlisted_clips_and_links_that_lead_outside_are_reported():
    write_audio_folder("clips")
    write("clips/extra.wav", WAV)
    shutil.move("clips/0.wav", "elsewhere.wav")
    Path("clips/0.wav").symlink_to("../elsewhere.wav")
    dataset = speech("clips")
    assert dataset.manifest["passed_over"] == {str(Path("clips/extra.wav").absolute()): "not listed in the metadata"}
    assert "links to files outside the corpus" in dataset.manifest["warnings"][0] and prompts(dataset) == WORDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "clip,words\n0.wav,zero\n", "no field 'file_name'; the fields are 'clip', 'words'"),
        ("metadata.jsonl", '{"clip": "0.wav"}\n', "no field 'file_name'; the fields are 'clip'"),
        ("metadata.csv", "file_name,text\n", "lists no clips"),
        ("metadata.jsonl", '{"audio_token": [8000], "text": "a"}\n', "not have ids of codec2:700: some are outside"),
        ("metadata.jsonl", '{"audio_token": [1, 2, 3, 4], "text": "a"}\n', "token 2 is 2"),
    ],
)
def test_a_table_that_cannot_be_meant_is_refused(name, content, message):
    write_clips("clips")
    write(f"clips/{name}", content)
    with pytest.raises(UserError, match=message):
        speech("clips")


def test_the_ids_of_other_codecs_need_no_library():
    table("a.parquet", audio_token=[[8191, 5]], text=["a"])
    focal = speech("a.parquet", codec="lucadellalib/focalcodec_12_5hz", tokenizer="none", vocab_size=8193)
    unknown = speech("a.parquet", codec="none", vocab_size=8193)
    assert rows(focal) == rows(unknown) and rows(focal)[0]["tokens"] == [8230, 8193, 8231, 8191, 5, 8192]
    assert focal.identity != unknown.identity
    with pytest.raises(UserError, match="does not fit codec2:700"):
        speech("a.parquet", tokenizer="none", vocab_size=8193)


@pytest.mark.parametrize("path", ["clips", "clips/metadata.csv"])
def test_a_changed_clip_or_codec_changes_the_identity(path):
    write_audio_folder("clips")
    first = speech(path)
    assert speech(path).path == first.path and speech(path, codec="codec2:700C").path == first.path
    assert speech(path, codec="codec2:1300").identity != first.identity
    write("clips/2.wav", audio_file(voice(9)))
    assert speech(path).identity != first.identity


def test_an_interrupted_preparation_does_not_encode_a_clip_twice(monkeypatch):
    write_audio_folder("clips")
    monkeypatch.setattr(speech_stage, "TASK_BYTES", 1)
    parse = audio.parse
    parsed = []

    def interrupt_once(content):
        parsed.append(content)
        if len(parsed) == 3:
            raise KeyboardInterrupt
        return parse(content)

    monkeypatch.setattr(coding.audio, "parse", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        speech("clips")
    assert prompts(speech("clips")) == WORDS and len(parsed) == 5


def test_data_for_a_model_must_have_its_ids():
    settings = DataSettings(path=str(Path(write_audio_folder("clips")).absolute()), codec="codec2")
    first_stage = tokenizer.of_ids(1105)
    assert prepare(settings, map, first_stage).vocabulary == VOCABULARY
    other_mode = transcripts.tokenizer_for(codecs.describe("codec2:1300"))
    assert prepare(settings.model_copy(update={"codec": None}), map, other_mode).vocabulary == other_mode.vocabulary
    for model_tokenizer in (other_mode, tokenizer.of_ids(8193), tokenizer.of_bytes()):
        with pytest.raises(UserError, match=r"The model (was trained on|reads text)"):
            prepare(settings, map, model_tokenizer)


def test_audio_for_a_text_recipe_names_the_recipe_for_speech(cli):
    write_clips("plain")
    as_parquet()
    table("only.parquet", audio=[{"bytes": WAV, "path": None}])
    for path in (write_audio_folder("clips"), "plain", "plain/0.wav", "plain/*.wav", as_tar(), "only.parquet"):
        result = cli("prepare", "gpt-tiny", f"data.path={path}", "cluster.workers=0")
        assert result.status == 2 and "rwkv7-speech" in result.err, path
    assert "rwkv7-speech" in prepared("c").manifest["warnings"][0]
    with pytest.raises(UserError, match="rwkv7-speech"):
        prepared("c", field="audio")

    write("text/a.txt", "Some words.")
    with pytest.raises(UserError, match="has no recordings"):
        speech("text")


def test_the_command_shows_an_example_as_words_and_numbers(cli):
    table("a.parquet", audio_token=[[7, 8]], text=["Hi there"])
    shown = cli("prepare", "data.path=a.parquet", "data.codec=none", "data.vocab_size=10", "--show", 1).out
    assert "hi there⟦7 8 <|endoftext|>⟧" in shown


def test_a_clip_too_long_for_the_context_is_counted():
    write_audio_folder("clips")
    write("clips/0.wav", audio_file(voice(0, seconds=1)))
    dataset = raylm.prepare(
        "rwkv7-tiny", "data.path=clips", "data.codec=codec2", "data.seq_len=64", "cluster.workers=0"
    )
    assert dataset.summary()["counts"] == {"examples too long, and cut at the end": 1}


def test_the_stored_data_set_of_version_3_opens_and_its_corpus_still_gives_the_same():
    shutil.copytree(ROOT / "tests/stored/dataset-v3", ".", dirs_exist_ok=True)
    stored = speech("dataset")
    assert stored.vocabulary == VOCABULARY and prompts(stored)[1] == "ann\none"
    assert speech("tokens.jsonl", prompt_field=["speaker", "text"]).identity == stored.identity
    with pytest.raises(UserError, match=r"prepared without this data\.codec"):
        speech("dataset", codec="codec2:1300")


def test_a_speaker_in_the_third_column_is_not_taken_for_the_transcript():
    write_clips("c/wavs")
    write("c/metadata.csv", "".join(f"{number}|{word}|{'ab'[number % 2]}\n" for number, word in enumerate(WORDS)))
    with pytest.raises(UserError, match=r"data\.prompt_field=2"):
        speech("c")
    assert prompts(speech("c", prompt_field=2)) == WORDS


def test_max_tokens_keeps_recordings_without_text_whole():
    write_clips("c")
    first, second, *_ = (row["tokens"] for row in rows(speech("c")))
    limited = speech("c", max_tokens=len(first) + len(second) + 10)
    assert [row["tokens"] for row in rows(limited)] == [first, second]
