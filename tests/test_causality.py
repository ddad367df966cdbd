"""The test for leaks finds each kind that is planted in a model, and nothing in a model that has none."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from raylm import Family
from raylm.models.blueprint import Blueprint
from raylm.settings.families import parse_model_settings
from raylm.training.causality import Causality, check_blueprint, check_model
from raylm.vocabulary import Vocabulary
from tests.support import FAMILIES, MODELS, random_model

WIDTH = 8
LENGTH = 40
VOCABULARY = Vocabulary(50, 49)


class Probed(Family):
    """An embedding, one residual layer that `layer(self, x)` computes, and a head that `head(self, x)` may change."""

    def __init__(self, layer, head=lambda self, x: x):
        torch.manual_seed(0)
        super().__init__(None, VOCABULARY, LENGTH)
        self.layer = layer
        self.before_head = head
        self.embedding = nn.Embedding(VOCABULARY.size, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
        self.gate = nn.Parameter(torch.zeros(()))
        self.gate_bias = nn.Parameter(torch.full((WIDTH,), -30.0))
        self.zero_matrix = nn.Parameter(torch.zeros(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY.size)

    def features(self, ids, cache=None):
        x = self.embedding(ids)
        return x + self.layer(self, x)

    def logits(self, features):
        return self.head(self.before_head(self, features))


def convolve(model, x, left=2):
    return model.conv(F.pad(x.mT, (left, 2 - left))).mT


def attend(model, x):
    return model.encoder(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


def following(x):
    return F.pad(x[:, 1:], (0, 0, 0, 1))


def only_at(position, x):
    return x * (torch.arange(x.shape[1]) == position)[:, None]


def convolve_by_fft(model, x, size=2 * LENGTH):
    kernel = torch.fft.rfft(torch.linspace(1, 0.1, LENGTH), size)[:, None]
    return torch.fft.irfft(torch.fft.rfft(x, size, dim=1) * kernel, size, dim=1)[:, :LENGTH]


def experts_with_dropout(model, x):
    result = torch.zeros_like(x)
    for is_chosen in (x[..., 0] > 0, x[..., 0] <= 0):
        result[is_chosen] = F.dropout(model.head(x[is_chosen])[:, :WIDTH], 0.5, model.training).float()
    return result


def carrying_state(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    model.batch_norm.running_mean += 1
    return x * model.calls + model.batch_norm.running_mean + random.random() + np.random.rand() + torch.rand_like(x)


LATER = "sees later tokens"
ROWS = "a row sees the other rows of its batch"
LEAKS = {
    "convolution one place off": (lambda model, x: convolve(model, x, left=1), LATER),
    "behind a gate of zero": (lambda model, x: model.gate * following(x), LATER),
    "behind a shut sigmoid": (lambda model, x: model.gate_bias.sigmoid() * following(x), LATER),
    "behind a matrix of zeros": (lambda model, x: following(x) @ model.zero_matrix, LATER),
    "faint": (lambda model, x: 0.002 * following(x), LATER),
    "at the first position": (lambda model, x: only_at(0, following(x)), "position 0 sees later tokens"),
    "at one odd position": (lambda model, x: only_at(26, following(x)), "position 26 sees later tokens"),
    "at the last but one": (lambda model, x: only_at(38, following(x)), "position 38 sees later tokens"),
    "a shift that wraps around": (lambda model, x: x.roll(1, dims=1), "position 0 sees later tokens"),
    "a circular convolution": (lambda model, x: convolve_by_fft(model, x, size=LENGTH), LATER),
    "a mean over the length": (lambda model, x: x.mean(1, keepdim=True), LATER),
    "a mean over the batch": (lambda model, x: x.mean(0, keepdim=True), ROWS),
    "a shift across rows": (lambda model, x: F.pad(x.flatten(0, 1)[:-1], (0, 0, 1, 0)).view_as(x), ROWS),
    "batch norm": (lambda model, x: model.batch_norm(x.mT).mT, "in training mode"),
    "attention without a mask": (lambda model, x: model.encoder(x), LATER),
    "attention across rows": (lambda model, x: attend(model, x.transpose(0, 1)).transpose(0, 1), ROWS),
    "only in evaluation": (lambda model, x: x if model.training else following(x), LATER),
}
HARMLESS = {
    "causal convolution": convolve,
    "torch's encoder layer": attend,
    "convolution by FFT": convolve_by_fft,
    "dropout inside experts": experts_with_dropout,
    "state and noise": carrying_state,
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", LEAKS)
def test_a_planted_leak_is_found_before_training(kind, precision):
    layer, finding = LEAKS[kind]
    assert finding in check_model(Probed(layer), is_trained=False, precision=precision).leak


@pytest.mark.parametrize("dim", [0, -2])
def test_a_leak_in_logits_is_found(dim):
    model = Probed(convolve, head=lambda model, x: x - x.mean(dim, keepdim=True))
    assert check_model(model, is_trained=False).leak


def test_trained_weights_are_tested_as_they_are():
    model = Probed(LEAKS["behind a gate of zero"][0])
    assert check_model(model, is_trained=True) == Causality()
    nn.init.constant_(model.gate, 0.01)
    assert LATER in check_model(model, is_trained=True).leak


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", HARMLESS)
def test_a_causal_layer_passes(kind, precision):
    assert check_model(Probed(HARMLESS[kind]), is_trained=False, precision=precision) == Causality()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_built_in_family_passes_at_every_cut(family):
    settings = parse_model_settings({"family": family} | MODELS[family])
    assert check_blueprint(Blueprint(settings, VOCABULARY, 12)) == Causality()
    assert check_model(random_model(family, seq_len=12), is_trained=True, precision="bf16") == Causality()


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = Probed(carrying_state).train()
    model.batch_norm.eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    check_model(model, is_trained=False)

    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()) == states
    assert model.training and not model.batch_norm.training and not hasattr(model, "calls")


def test_a_model_that_cannot_be_tested_does_not_pass():
    assert "ZeroDivisionError" in check_model(Probed(lambda model, x: 1 // 0), is_trained=False).untested
    assert "not finite" in check_model(Probed(lambda model, x: x.log()), is_trained=False).untested
