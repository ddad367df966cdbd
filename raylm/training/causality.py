"""Testing that a causal model's prediction depends only on the earlier tokens of its own row.

A model that sees the next token gets a very low loss that means nothing. The test runs random rows, and then runs them
again with each row's tokens replaced from some position on, which is that row's *cut*. No prediction before a cut may
change. The first row is left whole, so any change in it comes from another row.

- A leak may be at only a few positions, so as many cuts are tried as a small budget allows.
- Both training mode and evaluation mode are tested, since BatchNorm, for one, leaks only in the first.
- Before training, a gate that starts at zero would hide a leak behind it. So such weights get random values.
- A change counts only if it shows again on other tokens, in full precision. Rounding may tip a router's near tie.

Shapes:
    ids            [rows, length]
    cuts           [rows]
    fingerprints   [rows, length, FINGERPRINT_SIZE], random projections of the logits, which are too large to keep
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.ops import dispatch, upcast
from raylm.ops.cross_entropy import tokens_per_chunk
from raylm.training import hardware
from raylm.training.model_state import ModelState, restoring
from raylm.training.sharded import local

# A change below this fraction of the predictions' spread is rounding. In float32, an FFT convolution reaches 1e-6.
TOLERANCE = 1e-4
CONFIRMATIONS = 2  # How many other sets of tokens are tried before a change is put down to chance.
FINGERPRINT_SIZE = 8
LOGIT_RANGE = 1e3  # A logit further below its position's largest, such as -inf, counts as being this far below.

TOKENS_PER_PASS = 4096
MAX_WHOLE_LOGITS = 2**26  # More logits than this are computed in chunks, in training mode too.
BUILT_IN_ROWS = 4  # The test suite tries every cut on the built-in families, so a run tries only a few.
# A user's model gets this many forward FLOPs in each mode: about a second on a CPU core or on a GPU.
FLOP_BUDGET = {"cpu": 3e10, "cuda": 1e14}
MIN_CUTS = 6
MAX_PASSES = 64

QUIET_MATRIX_SCALE = 0.1  # A matrix is quiet if it shrinks its input to less than this.
VECTOR_NOISE = 0.3
GATE_LIMIT = 2.0  # A constant beyond plus or minus this may be the bias of a gate that starts shut.

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout)

Infer = Callable[[Callable[[], Any]], Any]


class Causality(NamedTuple):
    """The verdict. Both fields are None for a model that passed, and for one that is not meant to be causal."""

    leak: str | None = None  # What was found, such as "position 3 sees later tokens".
    untested: str | None = None  # Why the test could not run.


def check_blueprint(blueprint: Blueprint, seed: int = 0) -> Causality:
    """Test a new model on the CPU."""
    with hardware.torch_settings(torch.device("cpu"), threads=None):
        return check_model(blueprint.build(seed), is_trained=False, is_thorough=bool(blueprint.sources))


def check_model(
    model: Family, *, is_trained: bool, is_thorough: bool = True, precision: str = "fp32", infer: Infer | None = None
) -> Causality:
    """Test a model where it is, and leave it and the random state as they were.

    For a sharded model, all ranks call this, and `infer` runs each pass and returns the same result on all of them.
    """
    if not model.is_causal:
        return Causality()
    if type(model).features is Family.features:
        return Causality(untested="it has no method `features`")
    try:
        with restoring(model, model.device) as state, _plain_passes(), hardware.without_tf32():
            if not is_trained:
                _wake_quiet_weights(model)
            probe = _Probe(model, state, precision, infer or (lambda function: function()))
            return Causality(leak=probe.find_leak(is_thorough))
    except UserError:
        raise
    except _NotFinite:
        return Causality(untested="its logits are not finite on random tokens")
    except Exception as error:
        if infer is not None:  # A sharded model cannot go on after a pass that broke off.
            raise
        first_line = str(error).partition("\n")[0]
        return Causality(untested=f"it raised {type(error).__name__}: {first_line}".removesuffix(": "))


class _NotFinite(Exception):
    pass


class _NoDropout(TorchFunctionMode):
    """Inside an expert, a token's dropout mask would depend on how many other tokens chose that expert."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))


@contextmanager
def _plain_passes() -> Iterator[None]:
    """Nothing is compiled for the test's shapes. Sorted experts would round differently when their loads change."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), dispatch.twins_only(["mix_experts"]):
        yield


def _wake_quiet_weights(model: Family) -> None:
    """Add noise to the weights that could hide a path: matrices near zero, and vectors that are small or constant."""
    generator = torch.Generator(model.device).manual_seed(0)
    for parameter in model.parameters():
        values = local(parameter)
        if not values.is_floating_point() or not values.numel():
            continue
        size = float(torch.linalg.vector_norm(values)) / math.sqrt(values.numel())
        inputs = parameter.numel() // max(parameter.shape, default=1)  # For a matrix, its shorter side.
        if inputs > 1:
            if size * math.sqrt(inputs) >= QUIET_MATRIX_SCALE:
                continue
            std = inputs**-0.5
        elif values.min() == values.max() or size < QUIET_MATRIX_SCALE:
            values.clamp_(-GATE_LIMIT, GATE_LIMIT)
            std = VECTOR_NOISE
        else:
            continue
        noise = torch.empty_like(values).normal_(std=std, generator=generator)
        values.add_(noise if inputs > 1 else noise.abs())  # A vector may hold rates or scales, which must be positive.


class _Probe:
    def __init__(self, model: Family, state: ModelState, precision: str, infer: Infer) -> None:
        self.model = model
        self.state = state
        self.precision = precision
        self.infer = infer
        self.length = model.seq_len
        self.random = np.random.default_rng(0)
        self.directions: Tensor | None = None

    def find_leak(self, is_thorough: bool) -> str | None:
        cuts_by_pass = self._plan_cuts(is_thorough)
        for is_training in (False, True):
            ids = self._random_ids(len(cuts_by_pass[0]))
            before = self._fingerprints(ids, is_training, self.precision)
            for cuts in cuts_by_pass:
                after = self._fingerprints(self._replaced(ids, cuts), is_training, self.precision)
                suspects = _changed_before_cuts(before, after, cuts).any(1)
                leak = self._confirm(cuts, suspects, is_training) if suspects.any() else None
                if leak:
                    return f"{leak} in training mode" if is_training else leak
        return None

    def _plan_cuts(self, is_thorough: bool) -> list[Tensor]:
        """Return the cuts of each pass. A cut at the row's length leaves it whole."""
        length = self.length
        rows = max(2, min(TOKENS_PER_PASS // length, length if is_thorough else BUILT_IN_ROWS))
        passes = 1
        if is_thorough:
            budget = FLOP_BUDGET.get(self.model.device.type, FLOP_BUDGET["cpu"])
            flops_per_pass = 2 * max(1, self.model.parameter_count()) * rows * length
            passes = max(math.ceil(MIN_CUTS / (rows - 1)), min(MAX_PASSES, int(budget / flops_per_pass)))

        # Mistakes gather at the ends of a row and around the edges of chunks, so those cuts come first.
        edges = [2**power + offset for offset in (1, 0, -1) for power in range(length.bit_length(), 0, -1)]
        candidates = [length // 2 + 1, length - 1, 1, length - 2, *edges, *self.random.permutation(length).tolist()]
        cuts = [cut for cut in dict.fromkeys(candidates) if 0 < cut < length] or [0]
        passes = min(passes, math.ceil(len(cuts) / (rows - 1)))
        table = np.resize(cuts, (passes, rows - 1))
        return [torch.tensor([length, *row]) for row in table.tolist()]

    def _confirm(self, cuts: Tensor, suspects: Tensor, is_training: bool) -> str | None:
        """Try these cuts on other tokens. If a suspect row changes again, say what it sees."""
        for _ in range(CONFIRMATIONS):
            ids = self._random_ids(len(cuts))
            replaced = self._replaced(ids, cuts)
            before = self._in_full_precision(ids, is_training)
            changed = _changed_before_cuts(before, self._in_full_precision(replaced, is_training), cuts)
            rows = (changed.any(1) & suspects).nonzero().flatten().tolist()
            if not rows:
                continue

            row = rows[0]
            only_this_row = ids.clone()
            only_this_row[row] = replaced[row]
            changed = _changed_before_cuts(before, self._in_full_precision(only_this_row, is_training), cuts)[row]
            if changed.any():
                return f"position {int(changed.nonzero().max())} sees later tokens"
            return "a row sees the other rows of its batch"
        return None

    def _in_full_precision(self, ids: Tensor, is_training: bool) -> Tensor:
        try:
            return self._fingerprints(ids, is_training, "fp32")
        except (RuntimeError, AssertionError):  # Some GPU kernels take only half precision.
            return self._fingerprints(ids, is_training, self.precision)

    def _random_ids(self, rows: int) -> Tensor:
        ids = self.random.integers(self.model.vocabulary.scored_size, size=(rows, self.length))
        # Code that handles the ends of documents should run too.
        for row in range(0, rows, 2):
            ids[row, self.random.integers(self.length)] = self.model.vocabulary.end_id
        return torch.from_numpy(ids)

    def _replaced(self, ids: Tensor, cuts: Tensor) -> Tensor:
        """Give every position from its row's cut on another token."""
        size = self.model.vocabulary.scored_size
        others = (ids + torch.from_numpy(self.random.integers(1, max(2, size), size=ids.shape))) % size
        return torch.where(torch.arange(self.length) < cuts[:, None], ids, others)

    def _fingerprints(self, ids: Tensor, is_training: bool, precision: str) -> Tensor:
        """Every pass starts from the same buffers and the same random state."""
        model = self.model
        self.state.restore()
        model.train(is_training)
        model.accelerate(False, False)
        model.separate_sequences(np.arange(len(ids)))

        def run() -> Tensor:
            with hardware.autocast(model.device, precision), _NoDropout() if is_training else nullcontext():
                chunks = [self._project(logits) for logits in self._logits(ids.to(model.device), is_training)]
            return torch.cat(chunks).cpu().unflatten(0, ids.shape)

        fingerprints = self.infer(run)
        if not fingerprints.isfinite().all():
            raise _NotFinite
        return fingerprints

    def _logits(self, ids: Tensor, is_training: bool) -> Iterator[Tensor]:
        """Yield logits [tokens, ids]. Training gives `logits` whole rows, and evaluation gives it a flat list."""
        model = self.model
        if is_training and ids.numel() * model.vocabulary.size <= MAX_WHOLE_LOGITS:
            yield model(ids).flatten(0, 1)
            return
        for features in model.features(ids).flatten(0, 1).split(tokens_per_chunk(model.vocabulary.size, ids.device)):
            yield model.logits(features)

    def _project(self, logits: Tensor) -> Tensor:
        logits = upcast(logits)
        if self.directions is None:
            directions = np.random.default_rng(0).standard_normal((logits.shape[1], FINGERPRINT_SIZE))
            self.directions = torch.from_numpy(directions).to(logits)
        # Adding one number to all of a position's logits changes no prediction.
        relative = (logits - logits.amax(1, keepdim=True)).clamp_(min=-LOGIT_RANGE)
        with torch.autocast(logits.device.type, enabled=False):
            return relative @ self.directions


def _changed_before_cuts(before: Tensor, after: Tensor, cuts: Tensor) -> Tensor:
    """Return which predictions [rows, length] lie before their row's cut, and have changed by more than rounding."""
    spread = (before - before.mean((0, 1))).norm(dim=-1).mean()
    rounding = 10 * torch.finfo(before.dtype).eps * before.norm(dim=-1)
    has_changed = (after - before).norm(dim=-1) > TOLERANCE * spread + rounding
    return has_changed & (torch.arange(before.shape[1]) < cuts[:, None])
