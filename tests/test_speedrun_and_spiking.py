"""The parts of `gpt-speedrun`, and the ways in which `srcn` reads its synapses."""

import pytest
import torch

import raylm
from raylm.errors import UserError
from raylm.models.structures import Cache
from raylm.ops import dispatch, spiking
from raylm.ops.neurons import Neurons
from raylm.ops.trials import TrialSetup, run_trial
from tests.support import assert_same_weights, random_ids, random_model

SPEEDRUN = {"value_embeddings": True, "residual_weights": True, "token_shift": True, "bigram_rows": 97}
CPU = torch.device("cpu")


@pytest.mark.parametrize("part", SPEEDRUN)
def test_each_speedrun_part_is_causal_has_an_effect_and_generates_from_its_cache(part):
    model = random_model(dtype=torch.float64, **{part: SPEEDRUN[part]})
    ids = random_ids(2, 12)
    logits = model(ids)
    torch.testing.assert_close(model(ids[:, :7]), logits[:, :7])

    cache = Cache()
    pieces = [model(piece, cache) for piece in ids.split([5, 1, 1, 5], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), logits)

    plain = random_model(dtype=torch.float64)
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    assert not torch.allclose(plain(ids), logits)


@pytest.mark.slow
def test_a_speedrun_model_trains_sharded_and_refuses_to_be_exported(workshop):
    changes = {f"model.{key}": value for key, value in SPEEDRUN.items()}
    changes |= {"model.style": "modern", "optim.name": "muon", "train.precision": "fp64", "train.steps": 4}
    run = workshop.train(changes=changes)
    assert_same_weights(run.final, workshop.train(changes=changes | {"train.parallel": "fsdp"}, workers=2).final, 1e-8)
    with pytest.raises(UserError, match=r"no class with model\.value_embeddings"):
        raylm.export(run, "out")


def test_a_part_that_is_switched_off_is_the_same_run_as_one_that_is_unset(workshop):
    assert workshop.job(changes={"model.token_shift": False}).identity == workshop.job().identity


def test_srcn_reads_its_synapses_in_bf16_on_a_gpu_and_passes_its_trial():
    with dispatch.simulating("cuda"):
        with torch.autocast("cpu", torch.bfloat16):
            assert spiking.synapse_dtype(torch.zeros(1)) == torch.bfloat16
        verdict = run_trial(spiking.trial, TrialSetup(CPU, torch.bfloat16))
    assert verdict.failure is None and verdict.error > 1e-4


@pytest.mark.parametrize("recompute", [False, True])
def test_srcn_reads_its_synapses_once_in_each_direction_and_recomputing_changes_nothing(recompute):
    from torch.utils.flop_counter import FlopCounterMode

    setup = TrialSetup(CPU, torch.float64)
    batch, columns, neurons, partners, tokens, substeps = 2, 5, 8, 3, 9, 4
    synapses = setup.randn(columns, neurons, partners, neurons).requires_grad_()
    phases = setup.randn(tokens, batch, columns, neurons).requires_grad_()
    state = Neurons(*(setup.randn(batch, columns, neurons).abs().round() for _ in range(5)))

    def gradients(simulate, **options):
        raster, after = simulate(state, synapses, phases, 7, substeps, **options)
        return torch.autograd.grad(raster.sin().sum() + after.membrane.sum(), [synapses, phases])

    with FlopCounterMode(display=False) as counter:
        found = gradients(spiking.simulate, recompute=recompute)
    torch.testing.assert_close(found, gradients(spiking.simulate_plain))
    # The third product is the synapses' own gradient.
    assert counter.get_total_flops() == 3 * 2 * synapses.numel() * batch * tokens * substeps
