"""Finding the hidden matrices of any module, which are those that Muon trains, by how a forward pass uses them.

A hidden matrix is a weight that multiplies activations, in a matrix product, a recurrent layer or a convolution. That
leaves out what only looks like one: tables that are looked up or added, the output head, and depthwise filters.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raylm.models.family import Family

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm, _aten.bmm, _aten.convolution, _aten.mkldnn_rnn_layer}
_PRODUCTS_WITH_BIAS = {_aten.addmm, _aten.baddbmm}  # Their first argument is only added.
_LOOKUPS = {_aten.embedding, _aten._embedding_bag, _aten._embedding_bag_forward_only, _aten.index, _aten.index_select}

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_LAYERS_OF_MATRICES = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, *_CONVOLUTIONS)


class MatrixUse(TorchDispatchMode):
    """A block in which each use of the model's weights is noted."""

    def __init__(self, model: Family) -> None:
        super().__init__()
        self.model = model
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
        # A view shares its weight's storage. A copy, such as a masked or a normalised weight, is added when it is made.
        self.names: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        self.names.update({weight.untyped_storage(): name for name, weight in self.weights.items()})
        self.multiplied: list[str] = []
        self.convolved: set[str] = set()
        self.looked_up: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        op = func.overloadpacket
        operands = tree_leaves(args[1:] if op in _PRODUCTS_WITH_BIAS else args)
        storages = [operand.untyped_storage() for operand in operands if _is_dense(operand)]
        names = [self.names[storage] for storage in storages if storage in self.names]

        if op in _PRODUCTS or op in _PRODUCTS_WITH_BIAS:
            self.multiplied += names
            if op is _aten.convolution:
                self.convolved.update(names)
        elif op in _LOOKUPS:
            self.looked_up.update(names)
        else:
            for name, output in itertools.product(names, filter(_is_dense, tree_leaves(result))):
                if output.numel() == self.weights[name].numel():
                    self.names.setdefault(output.untyped_storage(), name)
        return result

    def hidden_matrices(self) -> frozenset[str]:
        """Return their names. A layer that this pass did not run, such as an idle expert, is judged by its type."""
        names = _layer_weights(self.model) | {name for name in self.multiplied if self._is_matrix(name)}
        last = self.multiplied[-1] if self.multiplied else None
        if last and max(self.weights[last].shape) >= self.model.vocabulary.scored_size:
            names.discard(last)  # The output head.
        return frozenset(names - self.looked_up)

    def _is_matrix(self, name: str) -> bool:
        weight = self.weights[name]
        return (weight.ndim == 2 or name in self.convolved) and min(weight.shape[:2]) > 1


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _layer_weights(model: nn.Module) -> set[str]:
    """Return the names of the matrices in torch's own layers."""
    layers = [module for module in model.modules() if isinstance(module, _LAYERS_OF_MATRICES)]
    weights = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    return {
        name
        for name, weight in model.named_parameters()
        if weight in weights and weight.ndim > 1 and min(weight.shape[:2]) > 1
    }


def hidden_layer_weights(model: Family) -> frozenset[str]:
    """Guess the hidden matrices of a model that cannot be run. Any with a row for each token id may be the head."""
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    return frozenset(name for name in _layer_weights(model) if shapes[name][0] != model.vocabulary.size)
