"""What a comparison decides before it trains: its candidates, their levelled settings, and the rates to try."""

import math
from pathlib import Path

import pytest
import yaml

from raylm.drivers.compare.imports import hashes_of_imports
from raylm.drivers.compare.rates import search_rates
from raylm.errors import UserError
from raylm.settings import recipe, study
from raylm.settings.study import CompareSettings

BUDGET = "compare.flops=1e12"
TINY_RECIPES = ["gpt-tiny", "moe-tiny", "denoiser-tiny", "rwkv7-tiny", "srcn-tiny"]


def configs(*arguments):
    return {str(variant): variant.config for variant in study.load(*arguments).variants}


def test_all_families_get_the_first_recipes_data_and_keep_their_own_training():
    loaded = study.load(*TINY_RECIPES, "data.path=corpus/", BUDGET)
    assert loaded.candidates == TINY_RECIPES
    for variant in loaded.variants:
        own = recipe.load(variant.candidate)
        config = variant.config
        assert config.data == loaded.shared.data
        assert (config.model, config.optim, config.train.batch_size) == (own.model, own.optim, own.train.batch_size)
        assert (config.train.steps, config.train.eval_every, config.train.eval_rows) == (None, 0, 256)
        assert (config.cluster.workers, config.cluster.threads) == (0, 1)

    data = loaded.shared.data
    assert (data.path, data.tokenizer, data.seq_len) == (str(Path("corpus").absolute()), "bpe", 64)
    assert data.validation_fraction == data.test_fraction == 0.05
    assert loaded.levelling.overruled == {
        "data.vocab_size": {"denoiser-tiny": 1024},
        "data.seq_len": {"denoiser-tiny": 24, "rwkv7-tiny": 128, "srcn-tiny": 128},
        "data.test_fraction": {"denoiser-tiny": 0.02},
        "data.tokenizer": {"srcn-tiny": "char"},
    }


def test_a_class_is_trained_as_the_first_recipe_is_wherever_it_stands():
    loaded = configs("models/mine.py:Net", "rwkv7-tiny", "gpt-tiny", "candidates.mine.py:Net.model.width=8", BUDGET)
    mine = loaded["mine.py:Net"]
    assert mine.model.family == f"{Path('models/mine.py').absolute()}:Net"
    assert mine.model.model_extra == {"width": 8}
    assert mine.optim == loaded["rwkv7-tiny"].optim != loaded["gpt-tiny"].optim
    assert mine.data.seq_len == loaded["gpt-tiny"].data.seq_len == 128


def test_a_subclass_of_a_built_in_family_starts_from_a_recipe_of_that_family():
    Path("sub.py").write_text("from raylm.models.rwkv7 import RWKV7\nclass Sub(RWKV7): pass\n")
    for recipes, expected in ((["gpt-tiny"], "rwkv7-tiny"), (["gpt-tiny", "rwkv7-3m"], "rwkv7-3m")):
        config = configs(*recipes, "sub.py:Sub", BUDGET)["sub.py:Sub"]
        assert (config.model.width, config.optim) == (recipe.load(expected).model.width, recipe.load(expected).optim)


def test_candidates_of_one_name_are_told_apart_by_their_folders():
    assert list(configs("a/mine.py:Net", "b/mine.py:Net", BUDGET)) == ["a/mine.py:Net", "b/mine.py:Net"]


STUDY = {
    "candidates": {
        "base": "gpt-tiny",
        "v1.5": {"recipe": "gpt-tiny", "optim.lr": 0.1, "model": {"layers": 3}},
        "bytes": {"recipe": "gpt-tiny", "data.tokenizer": "byte", "data.seq_len": 256, "ladder": {"one": None}},
    },
    "settings": {"data": {"path": "corpus"}, "optim.lr": 0.02},
    "ladder": {"small": {"model.width": 32}, "large": {"model.width": 64}},
    "compare": {"seconds": [60, 30, 60], "seeds": 5},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_study_files_settings_give_way_to_the_command_line_and_those_to_a_candidates_own(encoding):
    Path("my.yaml").write_text(yaml.safe_dump(STUDY, sort_keys=False), encoding, newline="\r\n")
    loaded = study.load("my.yaml")
    assert (loaded.name, loaded.compare.budgets, loaded.compare.seeds) == ("my", [30, 60], 5)
    assert study.load(STUDY).variants == loaded.variants

    changed = configs("my.yaml", "optim.lr=0.03", "candidates.v1.5.model.layers=4", "compare.flops=[2T]")
    assert {name: (it.model.width, it.model.layers, it.optim.lr) for name, it in changed.items()} == {
        "base (size small)": (32, 2, 0.03),
        "base (size large)": (64, 2, 0.03),
        "v1.5 (size small)": (32, 4, 0.1),
        "v1.5 (size large)": (64, 4, 0.1),
        "bytes (size one)": (96, 2, 0.03),
    }
    own_data = changed["bytes (size one)"].data
    assert (own_data.tokenizer, own_data.vocab_size, own_data.seq_len) == ("byte", None, 256)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["gpt-tiny"], "needs a budget"),
        ([BUDGET], "Name the candidates"),
        (["gpt-tiny", BUDGET, "compare.seconds=5"], "Give only one"),
        (["gpt-tiny", "compare.flops=[0]"], "compare.flops=0 is not valid"),
        (["gpt-tiny", "compare.flops=[1e12,"], "compare.flops"),
        (["gpt-tiny", "compare.flops=nan"], "compare.flops"),
        (["gpt-tiny", BUDGET, "compare.seed=3"], "Did you mean compare.seeds?"),
        (["gpt-tiny", BUDGET, "--seeds=3"], "Did you mean --compare.seeds?"),
        (["gpt-tiny", BUDGET, "compare.seeds=1e9"], "at most 1,000"),
        (["gpt-tiny", "gpt-tiny", BUDGET], "Two candidates are called gpt-tiny"),
        (["gpt-tiny", "rwkv-tiny", BUDGET], "Did you mean rwkv7-tiny?"),
        (["gpt-tiny", "mine.py", BUDGET], "Write mine.py:Name"),
        (["gpt-tiny", "absent.py:Net", BUDGET], "cannot find"),
        (["gpt-tiny", BUDGET, "train.steps=5"], "sets the length of each run"),
        (["gpt-tiny", BUDGET, "train.flops=5"], "sets the length of each run"),
        (["gpt-tiny", BUDGET, "train.eval_every=5"], "scored once"),
        (["gpt-tiny", BUDGET, "model.family=moe"], "would make all candidates the same"),
        (["gpt-tiny", "rwkv7-tiny", BUDGET, "model.heads=2"], "rwkv7-tiny: Unknown setting model.heads"),
        (["gpt-tiny", BUDGET, "candidates.gpt-tiny.data.seq_len=8"], "must be the same for all"),
        (["gpt-tiny", BUDGET, "candidates.gpt-tiny.cluster.workers=2"], "must be the same for all"),
        (["gpt-tiny", BUDGET, "candidates.gpt-tin.optim.lr=1"], "Did you mean gpt-tiny?"),
        (["study.yaml", "gpt-tiny"], "give it alone"),
        (["study.yaml", "model.width=16"], "model.width=16 has no effect"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_written(cli, words, expected):
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | {"candidates": {"base": "gpt-tiny"}}))
    result = cli("compare", *words)
    assert result.status == 2
    assert expected in result.err
    assert [file.name for file in Path().iterdir()] == ["study.yaml"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"candidates": {}}, "candidates"),
        ({"candidates": ["gpt-tiny"]}, "candidates"),
        ({"candidates": {"a": 3}}, "should be a recipe's name"),
        ({"candidates": {"a": {"optim.lr": 1}}}, "has no `recipe`"),
        ({"candidates": {"a": {"recipe": "gpt-tiny", "model.width": 8}}}, "each size of a sets its own"),
        ({"candidates": {"a": {"recipe": "gpt-tiny", "ladder": {"s": None}}}}, "ladder has no effect"),
        ({"ladder": [32, 64]}, "A ladder gives each size a name"),
        ({"ladder": {"odd": {"model.width": 33}}}, r"base \(size odd\): model.width=33"),
        ({"setings": {}}, "Did you mean settings?"),
    ],
)
def test_a_bad_study_is_explained(changes, expected):
    with pytest.raises(UserError, match=expected):
        study.load(STUDY | changes)


def searched(loss_of, gives_up=False, **settings):
    settings = CompareSettings(flops=[1], **settings)
    return search_rates(1.0, settings, loss_of, lambda: gives_up)


@pytest.mark.parametrize(
    ("optimum", "rates", "best", "is_at_edge"),
    [
        (1, [0.5, 1, 2], 1, False),
        (4, [0.5, 1, 2, 4, 8], 4, False),
        (0.5, [0.25, 0.5, 1, 2], 0.5, False),
        (1000, [0.5, 1, 2, 4, 8, 16, 32, 64], 64, True),
    ],
)
def test_a_search_goes_on_while_its_best_rate_is_at_an_edge(optimum, rates, best, is_at_edge):
    assert searched(lambda rate: abs(math.log(rate / optimum))) == (rates, True, best, is_at_edge)


def test_a_search_waits_for_scores_and_goes_below_rates_that_diverge():
    assert searched(lambda rate: None if rate > 2 else -rate) == ([0.5, 1, 2, 4], False, None, False)
    assert searched(lambda rate: math.inf if rate > 0.2 else -rate).best == 0.125
    assert searched(lambda rate: math.inf, lr_extensions=1) == ([0.25, 0.5, 1, 2], True, None, False)
    assert searched(lambda rate: math.inf, gives_up=True) == ([0.5, 1, 2], True, None, False)


@pytest.mark.parametrize("family", ["mine.py:Net", "mine:Net"])
@pytest.mark.parametrize("file", ["layers.py", "parts/__init__.py", "parts/gate.py", "parts/deep.py"])
def test_editing_a_file_that_a_model_imports_counts_as_a_change(family, file):
    Path("parts").mkdir()
    Path("mine.py").write_text("import torch, layers\ndef late():\n    from parts import gate\n")
    Path("layers.py").write_text("import mine\n")
    Path("parts/__init__.py").write_text("# A package.\n")
    Path("parts/gate.py").write_text("from .deep import *\n")
    Path("parts/deep.py").write_text("WIDTH = 1\n")
    settings = recipe.load("gpt-tiny", f"model.family={family}").model
    before = hashes_of_imports(settings)

    Path("unrelated.py").write_text("WIDTH = 1\n")
    assert hashes_of_imports(settings) == before
    Path(file).write_text(Path(file).read_text() + "WIDTH = 2\n")
    assert hashes_of_imports(settings) != before
