"""Loading model folders that are damaged or come from someone else, and the limits on a model's settings."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import raylm
from raylm.errors import UserError
from raylm.settings.families import FAMILIES, parse_model_settings
from raylm.settings.sampling import Filling
from tests.support import sentences, write_jsonl

FAMILY = """
from pathlib import Path
from torch import nn

class Net(nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)
        Path("ran").touch()
"""
HTML = "<script>alert(1)</script>`\n\n<img src=x>"


@pytest.fixture
def folder(workshop):
    return Path(shutil.copytree(workshop.trained().best, "model"))


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def become_another_user(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another-home").absolute()))


def answer_on_a_terminal(monkeypatch, answer):
    keyboard = io.StringIO(answer)
    monkeypatch.setattr(keyboard, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", keyboard)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)


@pytest.fixture
def own_family(workshop):
    Path("net.py").write_text(FAMILY)
    run = workshop.train("net.py:Net", {"train.steps": 1})
    Path("ran").unlink()
    return run.best


def test_the_users_own_code_runs_without_a_word_until_it_is_changed(own_family, cli, monkeypatch):
    monkeypatch.setenv("RAYLM_TRUST", "never")
    result = cli("generate", own_family, "--max-tokens", 1)
    assert (result.status, result.err) == (0, "")

    Path(own_family, "family.py").write_text(FAMILY + "# Changed")
    assert cli("generate", own_family).status == 2


@pytest.mark.parametrize("command", ["generate", "evaluate"])
@pytest.mark.parametrize(
    ("policy", "answer", "runs"),
    [("", None, True), ("", "y\n", True), ("", "\n", False), ("always", "", True), ("never", "y\n", False)],
)
def test_another_users_code_is_named_first(own_family, cli, monkeypatch, command, policy, answer, runs):
    become_another_user(monkeypatch)
    monkeypatch.setenv("RAYLM_TRUST", policy)
    if answer is not None:
        answer_on_a_terminal(monkeypatch, answer)

    result = cli(command, own_family)
    assert f"{own_family}/family.py" in result.err
    assert Path("ran").exists() == runs
    assert result.status == (0 if runs else 2)


def test_a_yes_is_remembered_but_does_not_outweigh_never(own_family, cli, monkeypatch):
    become_another_user(monkeypatch)
    answer_on_a_terminal(monkeypatch, "yes\n")
    assert [cli("generate", own_family).status for _ in range(2)] == [0, 0]
    for policy in ("never", "nevr"):
        monkeypatch.setenv("RAYLM_TRUST", policy)
        assert cli("generate", own_family).status == 2


@pytest.mark.parametrize("key", ["path", "validation_path", "mixture"])
def test_a_provenance_cannot_make_evaluate_read_a_file(folder, cli, monkeypatch, key):
    private = write_jsonl(Path("private.jsonl").absolute(), sentences(50))
    changes = {"path": None, "mixture": {"a": {"path": private}}} if key == "mixture" else {key: private}
    edit_json(folder / "provenance.json", lambda provenance: provenance["settings"]["data"].update(changes))
    edit_json(folder / "provenance.json", lambda provenance: provenance["data"].update(identity="other"))

    for settings in ([], ["data.min_length=1"]):
        result = cli("evaluate", folder, *settings)
        assert result.status == 2
        assert private in result.err
        assert not Path("cache").exists()

    answer_on_a_terminal(monkeypatch, "y\n")
    assert cli("evaluate", folder, "data.min_length=1").status == 0


@pytest.mark.parametrize("key", ["step", "tokens", "val_loss", "earlier_phase", "settings"])
def test_nothing_from_a_provenance_reaches_the_card_as_html(folder, key):
    nested = {"earlier_phase": {"published_as": HTML, "revision": HTML}, "settings": {"data": {"path": [HTML]}}}
    edit_json(folder / "provenance.json", lambda provenance: provenance.update({key: nested.get(key, HTML)}))
    raylm.export(folder, "out")
    page = MarkdownIt("commonmark").render(Path("out/README.md").read_text())
    assert "<script" not in page
    assert "<img" not in page


def test_a_folder_cannot_make_an_export_write_elsewhere(folder):
    raylm.export(folder, "first")
    files = {name: Path("first", name).read_text() for name in ("config.json", "tokenizer.json")}
    (folder / "published.json").write_text(json.dumps(files | {"../escaped": "", "code.py": ""}))
    raylm.export(folder, "out")
    assert not Path("escaped").exists()
    assert not Path("out/code.py").exists()


def zero_some_bytes(file):
    content = file.read_bytes()
    middle = len(content) // 2
    file.write_bytes(content[:middle] + bytes(3000) + content[middle + 3000 :])


def test_damaged_weights_are_refused_by_every_command(workshop, folder, cli):
    zero_some_bytes(folder / "model.safetensors")
    continuing = ["pretrain", workshop.recipe_file(), f"train.init_from={folder}"]
    for command in (["generate", folder], ["evaluate", folder], ["export", folder, "out"], continuing):
        result = cli(*command)
        assert result.status == 2
        assert "model.safetensors is damaged" in result.err

    new_hash = result.err.split("set that key to ")[1][:64]
    edit_json(folder / "provenance.json", lambda provenance: provenance.update(weights_hash=new_hash))
    assert cli("generate", folder).status == 0


def test_a_damaged_checkpoint_is_refused(workshop):
    checkpoint = Path(shutil.copytree(workshop.trained().checkpoints.all()[-1].place.path, "checkpoint"))
    zero_some_bytes(next(checkpoint.glob("*.distcp")))
    with pytest.raises(UserError, match="distcp is damaged"):
        raylm.load(checkpoint)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", lambda config: config.pop("vocabulary")),
        ("config.json", lambda config: config.update(seq_len="long")),
        ("config.json", lambda config: config.update(model=3)),
        ("config.json", lambda config: config["model"].update(family="gtp")),
        ("provenance.json", lambda provenance: provenance.update(earlier_phase="none")),
    ],
)
def test_a_damaged_description_is_refused(folder, name, change):
    edit_json(folder / name, change)
    with pytest.raises(UserError, match="damaged"):
        raylm.load(folder)


def test_a_cut_off_tokenizer_is_refused(folder, cli):
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text()[:200])
    result = cli("generate", folder, "--prompt", "the")
    assert result.status == 2
    assert "tokenizer.json" in result.err


@pytest.mark.parametrize("device", ["gpu", "mps", "CPU", "cuda:x", "cuda:99", ""])
def test_an_unknown_device_is_refused(workshop, cli, device):
    result = cli("generate", workshop.trained().path, "--device", device)
    assert result.status == 2
    assert "cpu" in result.err


def test_a_model_describes_itself_in_a_notebook(folder):
    model = raylm.load(folder.rename("<b>"))
    table = model._repr_html_()
    assert f"{model.module.parameter_count():,} parameters" in table
    assert "24 tokens" in table
    assert "&lt;b&gt;" in table


def whole_number_keys(section):
    """All but those that cost nothing however large they are."""
    keys = [key for key, field in section.model_fields.items() if "int" in str(field.annotation)]
    return [key for key in keys if key not in ("rotation_steps", "start_id", "seed")]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_size_of_a_model_has_a_limit(family):
    for key in whole_number_keys(FAMILIES[family]):
        with pytest.raises(UserError, match=f"model.{key}"):
            parse_model_settings({"family": family, key: "1e12"})


@pytest.mark.parametrize("key", [*whole_number_keys(Filling), "repetition_penalty"])
def test_every_size_in_sampling_has_a_limit(key):
    with pytest.raises(UserError, match=f"{key}.*at most"):
        Filling.checked({key: 10**12})


@pytest.mark.parametrize(
    "settings",
    [
        "gpt-tiny model.width=1e6 model.layers=1000",
        "gpt-tiny model.width=1e5 model.bigram_rows=1e10",
        "moe-tiny model.layers=1000 model.experts=1000",
        "moe-tiny model.width=1e6 model.expert_width=1e6 model.experts=100",
        "denoiser-tiny model.width=1e6 model.layers=100",
        "rwkv7-tiny model.width=640000 model.layers=100",
        "srcn-tiny model.columns=1e4 model.neurons=1e6",
    ],
)
def test_a_product_of_sizes_has_a_limit(cli, settings):
    result = cli("plan", *settings.split())
    assert result.status == 2
    assert "limit" in result.err


def test_a_list_for_a_users_family_has_a_limit():
    with pytest.raises(UserError, match="contains itself"):
        parse_model_settings({"family": "net.py:Net", "sizes": "[&a [*a]]"})


def test_the_largest_published_shapes_are_within_the_limits():
    llama_405b = {"style": "llama", "width": 16384, "layers": 126, "heads": 128, "mlp_width": 53248, "context": 10**7}
    kimi_k2 = {"family": "moe", "width": 7168, "layers": 61, "heads": 64, "experts": 384, "expert_width": 2048}
    assert [parse_model_settings(values).layers for values in (llama_405b, kimi_k2)] == [126, 61]
