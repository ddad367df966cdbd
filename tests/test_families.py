"""What is particular to each family, above all where its original went wrong."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import raylm
from raylm.errors import Diverged, UserError
from raylm.models import rwkv7
from raylm.models.family import Batch, Cache
from raylm.models.sampling import sample_tokens
from raylm.models.srcn import SRCN
from raylm.settings.families import RWKV7Settings
from raylm.settings.sampling import Filling, Sampling
from tests.support import (
    assert_same_weights,
    checkpoint_tensors,
    column,
    random_ids,
    random_model,
    results,
    weights,
    write_jsonl,
)


class TestSampling:
    def draws(self, chances, seen=(), **options):
        logits = torch.tensor(chances).log().expand(200_000, -1)
        counts = Counter(sample_tokens(logits, Sampling(**options), torch.Generator().manual_seed(0), seen).tolist())
        return [counts[id] / 200_000 for id in range(len(chances))]

    def test_rare_tokens_come_as_often_as_they_should(self):
        assert self.draws([0.9, 0.098, 0.002]) == pytest.approx([0.9, 0.098, 0.002], rel=0.15)

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({"top_k": 2}, [0, 0.625, 0.375]),
            ({"top_p": 0.6}, [0, 0.625, 0.375]),
            ({"top_p": 0.4}, [0, 1, 0]),
            ({"temperature": 0}, [0, 1, 0]),
            ({"temperature": 0.5}, [0.04 / 0.38, 0.25 / 0.38, 0.09 / 0.38]),
            ({"repetition_penalty": 2, "seen": [1]}, [0.2 / 0.75, 0.25 / 0.75, 0.3 / 0.75]),  # A negative logit.
        ],
    )
    def test_options(self, options, expected):
        assert self.draws([0.2, 0.5, 0.3], **options) == pytest.approx(expected, abs=0.005)


class TestGPT:
    @pytest.mark.parametrize("tied", [True, False])
    def test_the_modern_style_starts_near_a_uniform_guess(self, workshop, tied):
        shape = {"model.style": "modern", "model.tied": tied, "model.width": 512, "model.layers": 1}
        model = workshop.job(changes=shape).blueprint.build()
        ids = random_ids(4, 24, model.vocabulary.size)
        loss = torch.nn.functional.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        assert loss < math.log(model.vocabulary.size) + 0.5

    def test_dropout_is_on_in_training_only(self):
        model, ids = random_model(dropout=0.5), random_ids(2, 8)
        assert torch.equal(model(ids), model(ids))
        assert not torch.equal(model.train()(ids), model(ids))

    def test_padding_ids_are_never_sampled(self):
        model = random_model(vocab_size=5, vocab_multiple=64)
        assert model(random_ids(1, 2, 5)).shape[-1] == 64
        assert max(model.generate([0], Sampling(max_tokens=50, temperature=50, stop_at_end=False))) < 5

    def test_longer_inputs_than_the_context_are_refused(self):
        with pytest.raises(ValueError, match="context of 24"):
            random_model()(random_ids(1, 25))

    @pytest.mark.parametrize("style", ["gpt2", "llama"])
    def test_initial_deviations(self, workshop, style):
        changes = {"model.style": style, "model.width": 128, "model.layers": 8, "model.mlp_width": 128}
        block = workshop.job(changes=changes).blueprint.build().blocks[0]
        deviations = [it.weight.std().item() for it in (block.attention.qkv, block.attention.out, block.mlp.down)]
        assert deviations == pytest.approx([0.02, 0.005, 0.005], rel=0.05)


class TestMoE:
    @pytest.mark.slow
    def test_rotation_trains_one_expert_and_leaves_the_others_bit_identical(self, workshop):
        run = workshop.train("moe", {"train.checkpoint_every": 3, "train.keep_checkpoints": 9}, workers=2)
        assert column(run, "moe/active_expert") == [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0]
        for step, active in ((3, 1), (6, 2), (9, 0)):
            before, after = (weights(run.checkpoints.of(at).place.path) for at in (step, step + 3))
            moved = {name for name in before if not torch.equal(before[name], after[name])}
            assert {name for name in before if "routed" not in name or f"routed.{active}." in name} == moved
        state = checkpoint_tensors(run.checkpoints.of(12).place, "optimizer/")
        assert [state[f"blocks.1.mlp.routed.{n}.up.weight/step"] for n in range(3)] == [6, 3, 3]
        assert run.report["val"]["active_expert_loss"] != run.report["val"]["loss"]

    @pytest.mark.slow
    @pytest.mark.parametrize("rotation_steps", [0, 2])
    def test_experts_without_tokens_hang_nothing(self, workshop, rotation_steps):
        """Each worker has four tokens, in two micro-batches."""
        changes = {"model.experts": 16, "model.experts_per_token": 1, "model.rotation_steps": rotation_steps}
        changes |= {"data.seq_len": 2, "train.batch_size": 4, "train.micro_batch_size": 1, "train.steps": 5}
        changes |= {"data.validation_fraction": 0, "train.precision": "fp64"}
        assert_same_weights(workshop.train("moe", changes, 2).final, workshop.train("moe", changes).final, 1e-8)

    def test_loads_and_bias_are_the_same_with_recomputation_and_workers(self, workshop):
        changes = {"train.steps": 1, "model.experts": 5}
        runs = [workshop.train("moe", changes | {"train.recompute": on}, n) for on in (False, True) for n in (1, 2)]
        loads = torch.tensor([runs[0].metrics[0][f"moe/load/{n}"] for n in range(5)]) * 7 * 24 * 2
        torch.testing.assert_close(loads, loads.round())
        for run in runs:
            assert torch.equal(weights(run.final)["blocks.1.mlp.router.bias"], 0.001 * (loads.mean() - loads).sign())
        model, ids = random_model("moe").train(), random_ids(2, 9)
        model.accelerate(False, recompute=True)
        outcome = model.objective(Batch(ids, ids), {})
        outcome.objective.backward()
        assert outcome.sums["loads"].sum() == 2 * 9 * 2

    def test_the_cache_holds_only_the_latent_and_the_rotary_key(self):
        model, cache = random_model("moe"), Cache()
        model(random_ids(1, 10), cache)
        assert sum(tensor.numel() for tensor in cache.layers[0].values()) == 10 * (12 + 4)

    def test_shrinking_scores_cannot_cheat_the_normalized_balance(self):
        router = random_model("moe", router_bias="logit").expert_layers[0].router
        router.bias.data -= 20
        assert router(torch.randn(500, 32)).balance > 0.9

    def test_groups_go_by_role(self):
        model = random_model("moe", router_bias="logit")
        names = {parameter: name for name, parameter in model.named_parameters()}
        _, routers, _ = model.parameter_groups()
        assert [names[it] for it in routers.parameters] == ["blocks.1.mlp.router.weight", "blocks.1.mlp.router.bias"]


class TestDenoiser:
    def masks(self, **changes):
        model = random_model("denoiser", seq_len=202, **changes)
        (batch,) = model.updates([np.arange(200) % 49] * 300 + [np.array([49])], np.random.default_rng(0))
        picked = batch.inputs == model.mask_id
        assert torch.equal(picked, batch.targets != -1) and picked.any(1).all()
        assert (batch.inputs[:, 0] == model.start_id).all() and (batch.inputs[-1, 2:] == model.pad_id).all()
        return picked[:-1, 1:].double()

    def test_both_schemes_follow_their_settings(self):
        rates = self.masks(suffix_share=0, mask_rate_min=0.2, mask_rate_max=0.4).mean(1)
        assert rates.mean() == pytest.approx(0.3, abs=0.015) and rates.min() > 0.1 and rates.max() < 0.52
        assert (self.masks(suffix_share=1).diff() >= 0).all()
        assert (self.masks(suffix_share=0.3).diff() >= 0).all(1).double().mean() == pytest.approx(0.3, abs=0.08)
        assert (self.masks(suffix_share=0, mask_rate_min=0, mask_rate_max=0).sum(1) == 1).all()

    @pytest.mark.slow
    def test_validation_masks_depend_on_nothing_but_the_row(self, workshop):
        usual = workshop.trained("denoiser").report["val"]
        changes = {"train.seed": 5, "train.micro_batch_size": 3, "model.mask_rate_max": 0.2, "train.steps": 1}
        other = workshop.train("denoiser", changes, workers=2).report["val"]
        fixed = [key for key in usual if "unigram" in key or "targets" in key]
        assert [other[key] for key in fixed] == pytest.approx([usual[key] for key in fixed], abs=1e-12)
        assert usual["loss"] == pytest.approx(np.mean([usual[f"mask_{rate}/loss"] for rate in (0.15, 0.5, 0.85)]))
        assert usual["top5_accuracy"] > usual["accuracy"] and "perplexity" not in usual and usual["is_bound"]

    def test_a_resume_with_other_validation_rows_is_refused(self, workshop):
        with pytest.raises(UserError, match=r"train\.eval_rows was 512"):
            workshop.train("denoiser", {"train.eval_rows": 3}, run=workshop.trained("denoiser"))

    def test_padding_changes_nothing_and_the_noise_level_is_the_realised_share(self):
        model = random_model("denoiser", dtype=torch.float64)
        row = torch.tensor([[model.start_id, 4, model.mask_id, 7, 49]])
        padded = torch.nn.functional.pad(row, (0, 3), value=model.pad_id)
        torch.testing.assert_close(
            model.features(padded)[:, :5], model.features(row, noise=torch.tensor([0.25]).double())
        )

    def test_the_norms_epsilon(self):
        norm = random_model("denoiser").norm
        torch.testing.assert_close(norm(torch.full((32,), 1e-3)), norm.weight * 1e-3 / math.sqrt(2e-6))

    @pytest.mark.parametrize("policy", ["confidence", "left_to_right", "adaptive"])
    def test_filling_leaves_no_mask_and_no_end_in_a_gap(self, policy):
        model = random_model("denoiser", vocab_size=3)
        gap = model.generate([0, 1], Filling(gap=15, passes=4, policy=policy, temperature=9), suffix=[1])
        assert len(gap) == 15 and set(gap) == {0, 1}
        new = model.generate([0, 1], Filling(max_tokens=40, policy=policy, temperature=9, stop_at_end=False))
        assert len(new) == 40 and set(new) == {0, 1, 2}

    def test_infilling_from_the_command_line(self, workshop, cli):
        words = ["generate", workshop.trained("denoiser").path, "--prompt", "the ", "--suffix", " sees"]
        out = cli(*words, "--gap", 4, "--policy", "adaptive").out
        assert out.startswith("the ") and out.endswith(" sees\n") and len(out) == 14
        assert "Shorten" in cli(*words, "--gap", 40).err and cli(*words, "--policy", "best").status == 2

    def test_a_second_phase_may_mask_differently(self, workshop):
        changes = {"train.init_from": workshop.trained("denoiser").best, "model.suffix_share": 1, "train.steps": 2}
        assert raylm.load(workshop.train("denoiser", changes)).provenance["earlier_phase"]["step"] == 12


class TestRWKV7:
    @pytest.mark.parametrize(("width", "expected"), [(128, [32] * 4), (768, [64, 64, 32, 128])])
    def test_low_ranks(self, width, expected):
        assert list(rwkv7.ranks(RWKV7Settings(width=width)).values()) == expected

    def test_a_width_that_the_heads_do_not_divide_is_refused(self, cli):
        assert "not divisible by model.head_size=64" in cli("plan", "rwkv7-full", "model.width=96").err

    def test_padding_changes_neither_loss_nor_penalty_and_every_parameter_is_used(self):
        model, rows = random_model("rwkv7", dtype=torch.float64, logit_penalty=0.5), [np.arange(40), np.arange(3)]
        together = model.objective(Batch.of_next_tokens(rows, 49), {})
        apart = sum(model.objective(Batch.of_next_tokens([row], 49), {}).objective for row in rows)
        torch.testing.assert_close(together.objective, apart)
        assert together.objective > together.sums["loss"] + 1
        together.objective.backward()
        assert all(parameter.grad.any() for parameter in model.parameters())

    def test_generation_takes_constant_memory(self):
        model, cache, sizes = random_model("rwkv7"), Cache(), set()
        for _ in range(5):
            model(random_ids(1, 1), cache)
            sizes.add(sum(it.untyped_storage().nbytes() for layer in cache.layers.values() for it in layer.values()))
        assert len(sizes) == 1

    def test_speech_ids_go_in_and_come_out(self, workshop, cli):
        path = write_jsonl(
            "speech.jsonl", [[n % 7, 7, 8, 9][: 1 + n % 4] * (1 + n % 9) for n in range(99)], "audio_token"
        )
        changes = {"data.path": path, "data.tokenizer": "none", "data.field": "audio_token", "data.vocab_size": 11}
        run = workshop.train("rwkv7", changes | {"train.sample_every": 1})
        val = workshop.job("rwkv7", changes).dataset.splits["validation"]
        assert run.report["val"]["targets"] == val["tokens"] - val["documents"]
        model = raylm.load(run)
        ids = model.generate([3, 7], max_tokens=5, stop_at_end=False)
        assert ids[:2] == [3, 7] and len(ids) == 7
        printed = cli("generate", run.path, "--prompt", "3, 7", "--max-tokens", 5).out
        assert [int(id) for id in printed.split()] == model.generate([3, 7], max_tokens=5)
        assert (
            cli("generate", run.path, "--prompt", "hello").status
            == cli("generate", run.path, "--prompt", "11").status
            == 2
        )


class TestSRCN:
    def test_logits_do_not_depend_on_the_window(self):
        short, long = (random_model("srcn", dtype=torch.float64, window=window) for window in (3, 40))
        torch.testing.assert_close(short(random_ids(2, 30)), long(random_ids(2, 30)))

    def test_only_spikes_reach_the_head(self):
        model = random_model("srcn")
        model.threshold += 1000
        model.settings = model.settings.model_copy(update={"substeps": 1})  # Thresholds are clipped after the first.
        logits = model(torch.arange(50)[:, None])
        torch.testing.assert_close(logits, logits[:1].expand_as(logits))

    def test_the_first_motor_column_is_found_as_the_original_does(self):
        assert random_model("srcn", columns=250, neurons=1).first_motor == 114

    @pytest.mark.slow
    def test_each_window_is_an_update_and_every_rows_threshold_is_kept(self, workshop):
        run = workshop.trained("srcn", workers=2)
        last = run.checkpoints.of(12).place
        assert checkpoint_tensors(last, "optimizer/")["strengths/step"] == 12 * 3
        thresholds = checkpoint_tensors(last, "carried/")["threshold"]
        assert len(thresholds.flatten(1).unique(dim=0)) == 7
        assert torch.equal(weights(run.final)["threshold"], thresholds.mean(0))
        assert all(0 < rate < 0.5 for rate in column(run, "srcn/spike_rate"))
        further = workshop.train("srcn", {"train.init_from": run.final, "train.batch_size": 3, "train.steps": 1})
        assert column(further, "srcn/mean_threshold")[0] < column(run, "srcn/mean_threshold")[-1] < 2

    def test_a_bad_window_is_skipped_and_the_state_reset(self, workshop, monkeypatch):
        window, seen = SRCN.window, []

        def spoiled(self, ids, state, position):
            is_a_step = self.training and len(ids) == 7  # The test for leaks has another number of sequences.
            if is_a_step:
                seen.append(state)
            if is_a_step and position == 8:
                state = state | {"membrane": state["membrane"] * math.nan}
            return window(self, ids, state, position)

        monkeypatch.setattr(SRCN, "window", spoiled)
        changes = {"train.steps": 2, "train.micro_batch_size": None}
        run = workshop.train("srcn", changes | {"train.max_skips": 1})
        assert run.report["skipped_updates"] == 2 and all(map(math.isfinite, column(run)))
        assert seen[2].keys() == {"threshold"} and torch.equal(seen[2]["threshold"], seen[0]["threshold"])
        assert any("step 1, window 2" in getattr(event, "text", "") for event in workshop.events)
        with pytest.raises(Diverged):
            workshop.train("srcn", changes)

    def test_a_membrane_that_is_not_a_number_is_noticed_in_generation(self):
        model = random_model("srcn")
        model.strengths.data[0, 0, 0, 0] = math.nan
        with pytest.raises(Diverged):
            model.generate([1], model.sampling)

    def test_the_three_groups_have_the_originals_rates(self):
        groups = [number for it in raylm.plan("srcn-full").groups for number in (it["lr"], it["weight_decay"])]
        assert groups == pytest.approx([3e-4, 1e-4, 5e-5, 5e-4, 3e-4, 0])


class TestOwnFamily:
    SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab_size, width=8, poison=-1):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.idle = nn.Linear(1, 1)
        self.head.weight, self.poison = self.table.weight, poison

    def forward(self, ids):
        logits = self.head(self.table(ids))
        return logits * torch.nan if self.training and ids[0, 0] == self.poison else logits
"""

    @pytest.fixture(autouse=True)
    def source(self):
        Path("mine.py").write_text(self.SOURCE)

    @pytest.mark.slow
    def test_it_reaches_workers_and_model_folders_by_itself(self, workshop):
        run = workshop.train("mine.py:Net", {"model.width": "12"}, workers=2)
        assert_same_weights(run.final, workshop.train("mine.py:Net", {"model.width": 12}).final, 1e-5)
        Path("mine.py").write_text(self.SOURCE + "# changed")
        with pytest.raises(UserError, match=r"model\.family was Net \(source"):
            workshop.train("mine.py:Net", {"model.width": 12}, run=run)
        Path("mine.py").unlink()
        assert len(raylm.load(run).generate("the", max_tokens=30, stop_at_end=False)) > 30

    def test_a_module_name_works_too(self, workshop):
        assert workshop.train("mine:Net", {"train.steps": 1}).is_completed

    def test_all_workers_skip_when_one_has_a_bad_loss(self, workshop):
        changes = {"model.poison": 0, "train.max_skips": 12}
        process_group, alone = workshop.train("mine.py:Net", changes, 2), workshop.train("mine.py:Net", changes)
        assert 0 < process_group.report["skipped_updates"] == alone.report["skipped_updates"] < 12
        assert [record.keys() for record in results(process_group)] == [record.keys() for record in results(alone)]

    @pytest.mark.parametrize(
        ("words", "expected"),
        [
            (["model.family=yours.py:Net"], "cannot find"),
            (["model.family=mine.py:Nett"], "named Nett"),
            (["model.family=mine.py:Net", "model.depth=2"], "takes vocab_size, width, poison"),
            (["model.family=broken.py:Net"], "line 2: ZeroDivisionError"),
        ],
    )
    def test_mistakes_are_explained(self, cli, words, expected):
        Path("broken.py").write_text("\n1 / 0")
        result = cli("pretrain", *words)
        assert result.status == 2 and expected in result.err
