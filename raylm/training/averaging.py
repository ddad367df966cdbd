"""`optim.average`: an exponential moving average (EMA) of the weights.

With the decay d, the average after n steps is Σ dⁿ⁻ⁱ·wᵢ / Σ dⁿ⁻ⁱ over the weights w₁ … wₙ that those steps left.
Dividing by the sum is Adam's bias correction. It gives the initial weights no part in the average.

All of the model's state dict is averaged. A frozen parameter's average goes on approaching its value, and a buffer such
as a router's bias stays in step with the weights that it was tuned for. Each tensor's average has that tensor's type
and sharding, so an update needs no communication.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from raylm.training.sharded import local


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        """The model must be on its device, and sharded if it is to be."""
        self.model = model
        self.decay = decay
        self.total_weight = 0.0  # Σ dⁿ⁻ⁱ. It is 0 until the first update.
        tensors = model.state_dict(keep_vars=True)
        copies = {tensor: torch.zeros_like(tensor.detach()) for tensor in dict.fromkeys(tensors.values())}
        # The averages, by their names in the state dict. Tied weights share one.
        self.tensors = {name: copies[tensor] for name, tensor in tensors.items()}

    @property
    def is_empty(self) -> bool:
        return self.total_weight == 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in set(self.tensors.values()))

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each average once, with the model's tensor. That is looked up anew, as a model may replace a buffer."""
        current = self.model.state_dict(keep_vars=True)
        yield from {average: current[name] for name, average in self.tensors.items()}.items()

    @torch.no_grad()
    def update(self) -> None:
        """Add the model's present weights. Call this after each step that has changed them."""
        self.total_weight = self.decay * self.total_weight + 1
        fraction = 1 / self.total_weight
        averages = []
        parameters = []
        for average, tensor in self._pairs():
            if not tensor.is_floating_point():  # A count or an index has no meaningful average.
                local(average).copy_(local(tensor))
            elif isinstance(tensor, nn.Parameter):
                averages.append(local(average))
                parameters.append(local(tensor))
            else:  # A buffer may hold infinities, as an attention mask does. Interpolating those would give NaN.
                interpolated = average.lerp(tensor, fraction)
                average.copy_(interpolated.where(interpolated.isfinite(), tensor))
        torch._foreach_lerp_(averages, parameters, fraction)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the model has the averaged weights. Afterwards it has its own again, bit for bit.

        The two are exchanged in place, so nothing may be saved within the block. An empty average changes nothing.
        """
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        if self.is_empty:
            return
        for average, tensor in self._pairs():
            held = local(tensor).clone()
            local(tensor).copy_(local(average))
            local(average).copy_(held)
