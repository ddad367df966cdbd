"""Parts of `gpt`, subclasses of built-in families, classes without a file, and Muon on any module."""

import linecache
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch

import raylm
from raylm.drivers.jobs import JobBuilder
from raylm.errors import UserError
from raylm.models.own import PlainModule
from raylm.settings import recipe, study
from raylm.settings.notebook_code import is_pickled, name_of
from raylm.vocabulary import Vocabulary
from tests.support import FAMILIES, MODELS, assert_same_weights, checkpoint_tensors, column, random_ids, run_cli

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

import raylm.models.rwkv7
from raylm.models import denoiser, gpt, srcn
from raylm.models.moe import MoE as Experts


class Conv(nn.Module):
    left = 2

    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3)

    def forward(self, x):
        return self.conv(F.pad(x.mT, (self.left, 2 - self.left))).mT


class Wide(nn.Sequential):
    def __init__(self, dim, mlp_width, heads=1):
        assert heads == 1
        super().__init__(nn.Linear(dim, mlp_width), nn.Tanh(), nn.Linear(mlp_width, dim))


class Tuple(Conv):
    def forward(self, x):
        return x, None


class GPUOnly(Wide):
    def forward(self, x):
        assert x.is_cuda, "no kernel for a CPU"


class Needy(nn.Module):
    def __init__(self, width, kernel):
        super().__init__()


class Zoo(nn.Module):
    def __init__(self, vocab_size, seq_len, width=8):
        super().__init__()
        self.head = nn.Linear(width, vocab_size)
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(torch.randn(seq_len, width))
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.conv = Conv(width)
        self.depthwise = nn.Conv1d(width, width, 3, groups=width)
        self.log_rates = nn.Parameter(torch.zeros(width, 4))
        self.masked = nn.Parameter(torch.eye(width))
        self.up = nn.utils.parametrizations.weight_norm(nn.Linear(width, 64))
        self.down = nn.Parameter(torch.zeros(64, width))

    def forward(self, ids):
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        x = self.conv(self.gru(self.lstm(x)[0])[0])
        x = x + self.attention(x, x, x, attn_mask=torch.ones(x.shape[1], x.shape[1]).triu(1).bool())[0]
        x = x + self.depthwise(F.pad(x.mT, (2, 0))).mT
        x = (x[..., None] * self.log_rates.exp()).mean(-1) @ self.masked.tril()
        return self.head(x + torch.einsum("blh,hw->blw", self.up(x), self.down))


class Between(gpt.GPT):
    pass


class gpt_subclass(Between):
    def __init__(self, settings, vocabulary, seq_len):
        super().__init__(settings, vocabulary, seq_len)
        self.scale = getattr(settings, "scale", 1)

    def logits(self, features):
        return self.scale * super().logits(features)


class moe_subclass(Experts):
    pass


class rwkv7_subclass(raylm.models.rwkv7.RWKV7):
    pass


class denoiser_subclass(denoiser.Denoiser):
    pass


class srcn_subclass(srcn.SRCN):
    pass
"""
VOCABULARY = Vocabulary(50, 49)
SHORT = {"train.steps": 4, "train.eval_every": 2, "train.eval_rows": 4, "train.micro_batch_size": 7}


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    file = tmp_path_factory.mktemp("code") / "own_classes.py"
    file.write_text(SOURCE)
    return file


def build(*settings):
    builder = JobBuilder.of(recipe.load(*settings))
    builder.check()
    return builder.blueprint(VOCABULARY).build(seed=3)


def muon_names(model):
    matrices = set(model.hidden_matrices())
    return {name for name, weight in model.named_parameters() if weight in matrices}


class TestParts:
    @pytest.mark.parametrize("style", ["gpt2", "llama", "modern"])
    def test_all_other_weights_start_as_in_the_stock_model(self, mine, style):
        settings = ["gpt-tiny", f"model.style={style}", "model.width=16", "model.bigram_rows=7"]
        stock = build(*settings).state_dict()
        mixed = build(*settings, f"model.mixer={mine}:Conv").state_dict()
        both = build(*settings, f"model.mixer={mine}:Conv", f"model.mlp={mine}:Wide").state_dict()
        for before, after, replaced in [(stock, mixed, ".attention."), (mixed, both, ".mlp.")]:
            kept = [{name: tensor for name, tensor in each.items() if replaced not in name} for each in (before, after)]
            torch.testing.assert_close(*kept, rtol=0, atol=0)
        assert not torch.equal(*(mixed[f"blocks.{layer}.attention.net.conv.weight"] for layer in (0, 1)))

    def test_flops_and_muon_follow_the_part(self, mine):
        settings = ["gpt-tiny", "model.width=16", "model.layers=2", "data.seq_len=10"]
        stock = build(*settings)
        mixed = build(*settings, f"model.mixer={mine}:Conv")
        assert stock.flops_per_token() - mixed.flops_per_token() == 6 * 2 * (4 * 16**2 + 10 * 16 - 3 * 16**2)
        kept = {name for name in muon_names(stock) if ".mlp." in name}
        assert muon_names(mixed) == kept | {f"blocks.{layer}.attention.net.conv.weight" for layer in (0, 1)}

    @pytest.mark.parametrize("key", ["mixer", "mlp"])
    def test_generation_and_scores_see_the_whole_context(self, mine, key):
        model = build("gpt-tiny", "model.width=16", "model.style=llama", f"model.{key}={mine}:Conv").eval()
        ids = [3, 1, 4]
        with torch.no_grad():
            generated = model.generate(ids, raylm.Sampling(temperature=0, max_tokens=6, stop_at_end=False))
            log_probabilities = model(torch.tensor([ids + generated]))[0, 2:-1].log_softmax(-1)
            scores = list(model.score_requests([(ids, generated), (ids, generated[:2])], before_pass=lambda: None))
        assert log_probabilities.argmax(-1).tolist() == generated
        expected = log_probabilities.amax(-1).cumsum(0)
        assert [score[0] for _, score in sorted(scores)] == pytest.approx(
            [float(expected[-1]), float(expected[1])], rel=1e-5
        )

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            (["model.mixer=Conv"], "names no class"),
            (["model.mixer=lost.py:Conv"], "model.mixer=.*cannot find"),
            (["model.mlp={}:Cnov"], "model.mlp: .* named Cnov"),
            (["model.mixer={}:Needy"], "kernel"),
            (["model.mixer={}:Tuple"], "returned a tuple"),
            (["model.mlp={}:Tuple", "model.mask_documents=true"], "returned a tuple"),
            (["model.mixer={}:Conv", "model.mask_documents=true"], "not told where documents start"),
            (["model.mlp={}:Conv", "model.mask_documents=true"], "looks at other positions"),
            (["model.mixer={}:Conv", "model.value_embeddings=true"], "replaces the attention"),
            (["model.mixer={}:Conv", "model.kv_heads=1"], "kv_heads has no effect, because model.mixer"),
            (["model.mlp={}:Wide", "model.style=gpt2", "model.gelu=tanh"], "gelu has no effect, because model.mlp"),
        ],
    )
    def test_mistakes_are_explained(self, mine, settings, message):
        with pytest.raises(UserError, match=message):
            build("gpt-tiny", *(setting.format(mine) for setting in settings))(random_ids(1, 4))

    def test_a_recipe_and_a_whole_study_may_set_keys_of_the_replaced_layer(self, mine):
        mixer = {"model.mixer": f"{mine}:Conv"}
        assert recipe.load("gpt-shakespeare", mixer).model.replaced_keys().keys() == {"kv_heads", "rope_base", "bias"}
        content = {"candidates": {"stock": "gpt-tiny", "conv": {"recipe": "gpt-tiny"} | mixer}}
        study.load(content, "compare.flops=1e9", "model.rope_base=50")
        with pytest.raises(UserError, match="rope_base has no effect"):
            study.load(content, "compare.flops=1e9", "candidates.conv.model.rope_base=50")

    def test_an_mlp_that_treats_positions_alone_keeps_documents_apart(self, mine):
        model = build("gpt-tiny", "model.style=llama", f"model.mlp={mine}:Wide", "model.mask_documents=true")
        logits = model(torch.tensor([[1, 2, 49, 5, 6], [7, 8, 49, 5, 6]]))
        torch.testing.assert_close(logits[0, 3:], logits[1, 3:])

    def test_an_mlp_that_needs_a_gpu_goes_untested_with_a_warning(self, mine, capsys):
        build("gpt-tiny", f"model.mlp={mine}:GPUOnly", "model.mask_documents=true")
        assert "no kernel for a CPU), so it was not tested" in " ".join(capsys.readouterr().err.split())

    def test_the_file_travels_with_the_run_and_needs_trust(self, workshop, tmp_path, monkeypatch, capsys):
        file = tmp_path / "part.py"
        file.write_text(SOURCE)
        changes = SHORT | {"model.mixer": f"{file}:Conv", "optim.name": "muon"}
        whole = workshop.train("gpt", changes)
        resumed = workshop.train("gpt", changes, run=workshop.train("gpt", changes, stop_at=2))
        assert_same_weights(whole.final, resumed.final)
        file.write_text(SOURCE + "# edited")
        with pytest.raises(UserError, match=r"model\.mixer"):
            workshop.train("gpt", changes, run=whole)

        file.unlink()
        assert Path(whole.best, "mixer.py").read_text() == SOURCE
        monkeypatch.setenv("RAYLM_TRUST", "never")
        assert raylm.load(whole.best).generate("the", max_tokens=3).startswith("the")
        continued = ["gpt-tiny", f"train.init_from={whole.best}"]
        assert JobBuilder.of(recipe.load(*continued)).sources == {"mixer": SOURCE}
        exported = run_cli(capsys, "export", whole.best, tmp_path / "exported")
        assert exported.status == 2 and "model.mixer" in exported.err

        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        with pytest.raises(UserError, match=r"mixer\.py"):
            raylm.load(whole.best)
        with pytest.raises(UserError, match=r"mixer\.py"):
            JobBuilder.of(recipe.load(*continued))


def test_muon_finds_the_hidden_matrices_of_any_module(mine):
    names = muon_names(build("gpt-tiny", f"model.family={mine}:Zoo", "data.seq_len=4"))
    recurrent = {f"{layer}.weight_{side}_l0" for layer in ("lstm", "gru") for side in ("ih", "hh")}
    others = {
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        "conv.conv.weight",
        "masked",
        "up.parametrizations.weight.original1",
        "down",
    }
    assert names == {f"net.{name}" for name in recurrent | others}


def test_a_run_keeps_the_optimizers_that_the_first_release_chose(workshop, mine, monkeypatch):
    family = f"{mine}:Zoo"
    changes = SHORT | {"optim.name": "muon", "data.seq_len": 6}
    with monkeypatch.context() as patch:
        patch.setattr("raylm.models.own._hidden_matrices", lambda model, _: PlainModule.hidden_matrices(model))
        whole = workshop.train(family, changes)
        stopped = workshop.train(family, changes, stop_at=2)
    resumed = workshop.train(family, changes, run=stopped)
    assert_same_weights(whole.final, resumed.final)
    assert "net.gru.weight_hh_l0/exp_avg" in checkpoint_tensors(resumed.checkpoints.of(4).place, "optimizer/")


class TestSubclasses:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_a_subclass_takes_its_familys_recipe(self, mine, family):
        sizes = {f"model.{key}": value for key, value in MODELS[family].items()} | {"data.seq_len": 8}
        stock = build(f"{family}-tiny", sizes)
        own = build(f"{family}-tiny", sizes, f"model.family={mine}:{family}_subclass")
        torch.testing.assert_close(own.state_dict(), stock.state_dict(), rtol=0, atol=0)
        assert own.settings.model_dump(exclude={"family", "extends"}) == stock.settings.model_dump(exclude={"family"})
        assert own.settings.layout(is_text=True) == stock.settings.layout(is_text=True)
        assert muon_names(own) == muon_names(stock)
        assert pickle.loads(pickle.dumps(own.settings)) == own.settings

    def test_keys_are_checked_and_may_be_its_own(self, mine):
        subclass = ["gpt-tiny", f"model.family={mine}:gpt_subclass"]
        assert build(*subclass, "model.scale=0.5").scale == 0.5
        with pytest.raises(UserError, match="Did you mean width"):
            build(*subclass, "model.widht=8")
        with pytest.raises(UserError, match="not divisible"):
            build(*subclass, "model.width=7")

    def test_a_base_class_in_another_file_is_named_by_a_setting(self, mine):
        mine.with_name("far.py").write_text("import own_classes\nclass Far(own_classes.Between): pass")
        subclass = ["gpt-tiny", f"model.family={mine.with_name('far.py')}:Far"]
        with pytest.raises(UserError, match=r"Add model\.extends=gpt"):
            build(*subclass)
        assert build(*subclass, "model.extends=gpt").parameter_count() == build("gpt-tiny").parameter_count()

    def test_a_subclass_that_builds_its_own_settings_keeps_free_keys(self, tmp_path):
        (tmp_path / "old.py").write_text(
            "from raylm.models.gpt import GPT, GPTSettings\n"
            "class Old(GPT):\n"
            "    def __init__(self, settings, *sizes):\n"
            "        super().__init__(GPTSettings(layers=1, heads=1, **settings.model_extra), *sizes)\n"
        )
        settings = ["gpt-tiny", f"model.family={tmp_path}/old.py:Old", "model.width=8"]
        assert recipe.load(*settings).model.model_dump().keys() == {"family", "rows", "width"}
        assert build(*settings).settings.width == 8

    def test_own_code_starts_from_weights_that_fit_it(self, workshop, mine, tmp_path):
        origin = workshop.trained("gpt").final
        start = SHORT | {"train.init_from": origin, "train.eval_at_start": True, "train.steps": 1}
        expected = column(workshop.train("gpt", start), "val/loss")[0]
        subclass = workshop.train(f"{mine}:gpt_subclass", start)
        assert column(subclass, "val/loss")[0] == expected
        assert type(raylm.load(subclass.final).module).__name__ == "gpt_subclass"

        (tmp_path / "plain.py").write_text(
            "from torch import nn\n"
            "from raylm.models import gpt\n"
            "class Plain(nn.Module):\n"
            "    def __init__(self, vocab_size, seq_len):\n"
            "        super().__init__()\n"
            f"        stock = gpt.GPT(gpt.GPTSettings(**{MODELS['gpt']}), gpt.Vocabulary(vocab_size, 0), seq_len)\n"
            "        self.embedding, self.blocks, self.norm = stock.embedding, stock.blocks, stock.norm\n"
            "        self.frequencies = stock.frequencies\n"
            "    def forward(self, ids):\n"
            "        x = self.embedding(ids)\n"
            "        for block in self.blocks:\n"
            "            x = block(x, gpt.rotary_table(self.frequencies, 0, ids.shape[1], x), None)\n"
            "        return self.norm(x) @ self.embedding.weight.T\n"
        )
        assert column(workshop.train(f"{tmp_path}/plain.py:Plain", start), "val/loss")[0] == pytest.approx(expected)
        with pytest.raises(UserError, match="do not fit"):
            workshop.train(f"{mine}:Zoo", start)


CELLS = [
    "import math\nimport torch\nfrom torch import nn\nimport torch.nn.functional as F\nWIDTH = 8\nSIZES = {'up': 2}",
    "def squash(x):\n    return F.gelu(x) / math.sqrt(SIZES['up'])",
    "class Layer(nn.Linear):\n    def forward(self, x):\n        return squash(super().forward(x))",
    "print('training')\n"
    "class Net(nn.Module):\n"
    "    def __init__(self, vocab_size, width=WIDTH):\n"
    "        super().__init__()\n"
    "        self.layers = nn.Sequential(nn.Embedding(vocab_size, width), Layer(width, vocab_size))\n"
    "    def forward(self, ids):\n"
    "        return self.layers(ids)\n",
]


def run_cells(monkeypatch, cells, keeps_source=True):
    """Run cells as IPython does: in a new `__main__` without a file, with their text in `linecache`."""
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    for cell in cells:
        name = f"<cell {hash(cell)} {keeps_source}>"
        if keeps_source:
            monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), vars(main))
    return main


class TestNotebooks:
    def test_a_class_trains_resumes_in_a_new_session_and_loads_without_it(self, workshop, monkeypatch):
        stopped = workshop.train(run_cells(monkeypatch, CELLS).Net, SHORT, stop_at=2)
        run_cells(monkeypatch, ["unrelated = 1", *CELLS, "WIDTH = 9"])
        run = workshop.train("__main__:Net", SHORT, run=stopped)
        assert column(run, "step")[-1] == 4

        run_cells(monkeypatch, [])
        source = Path(run.final, "family.py").read_text()
        assert "def squash" in source and "WIDTH = 8" in source and "training" not in source
        assert raylm.load(run.final).generate("the", max_tokens=2).startswith("the")

    @pytest.mark.parametrize("edit", ["SIZES['up'] = 3", "def squash(x):\n    return x", "Net.forward = lambda *_: 0"])
    def test_a_change_to_what_the_class_uses_makes_another_run(self, monkeypatch, edit):
        before = name_of(run_cells(monkeypatch, CELLS).Net)
        assert name_of(run_cells(monkeypatch, [*CELLS, edit]).Net) != before

    @pytest.mark.parametrize("keeps_source", [True, False])
    def test_a_subclass_of_gpt_takes_its_settings(self, monkeypatch, keeps_source):
        cells = [
            "from dataclasses import dataclass\nfrom raylm.models.gpt import GPT",
            "@dataclass\nclass Options:\n    scale: int = 2",
            "class Sub(GPT):\n    scale = Options().scale",
        ]
        subclass = run_cells(monkeypatch, cells, keeps_source).Sub
        assert is_pickled(Path(name_of(subclass).rpartition(":")[0]).read_text()) != keeps_source
        model = build("gpt-tiny", {"model.family": subclass})
        assert (model.scale, model.parameter_count()) == (2, build("gpt-tiny").parameter_count())

    def test_a_class_in_a_function_keeps_its_variables(self):
        factor = 3

        class Scale(torch.nn.Module):
            def __init__(self, width):
                super().__init__()

            def forward(self, x):
                return factor * x

        model = build("gpt-tiny", {"model": {"mlp": Scale}})
        assert model.blocks[0].mlp(torch.ones(1)) == 3

    def test_a_class_without_source_is_pickled_alike_in_every_session(self, monkeypatch, capsys):
        net = run_cells(monkeypatch, CELLS, keeps_source=False).Net
        reference = name_of(net)
        assert "stored as a pickle" in " ".join(capsys.readouterr().err.split())
        assert name_of(run_cells(monkeypatch, CELLS, keeps_source=False).Net) == reference
        run_cells(monkeypatch, [])
        assert build("gpt-tiny", f"model.family={reference}")(random_ids(2, 3)).shape == (2, 3, 50)
