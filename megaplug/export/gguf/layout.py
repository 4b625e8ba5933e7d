"""Which tensors a GGUF holds for a model: their names, shapes and types, and where each is from."""

import torch
from torch import Tensor

from megaplug.export.gguf.architectures.base import Architecture
from megaplug.export.gguf.mixes import tensor_types
from megaplug.export.weights import ModelWeights


class Layout:
    """Every mapping is by the tensors' names in the file."""

    def __init__(self, weights: ModelWeights, architecture: Architecture, dtype: str) -> None:
        self._weights, self.architecture, self.dtype = weights, architecture, dtype
        self._computed = architecture.computed_tensors()
        parts = {architecture.tensor_name(name): part for name, part in weights.parts.items()}
        self.parts = {name: part for name, part in parts.items() if not architecture.omits(name)}
        self._omitted = {name: part for name, part in parts.items() if name not in self.parts}
        self.transforms = {name: architecture.transform(name) for name in self.parts}
        self.shapes = {name: tensor.shape for name, tensor in self._computed.items()} | {
            name: self.transforms[name].to_file(torch.empty(part.shape, device="meta")).shape
            for name, part in self.parts.items()
        }
        self.types = tensor_types(dtype, self.shapes, architecture.metadata())

    def check_omitted(self) -> None:
        """Lets the transforms refuse a tensor that the file cannot do without after all."""
        for name, part in self._omitted.items():
            self.architecture.transform(name).to_file(self._weights.read(part))

    def read(self, name: str) -> Tensor:
        """A new fp32 tensor, as the file would hold it if nothing were rounded."""
        if name in self._computed:
            return self._computed[name].clone()
        return self.transforms[name].to_file(self._weights.read(self.parts[name]))
