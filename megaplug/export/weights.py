"""A checkpoint's weights as they are exported, one at a time: folded, and perhaps pruned."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megaplug.base.causal_lm import CausalLM
from megaplug.export.pruning import remove_layers
from megaplug.models.io.matching import GATES, require_model
from megaplug.models.io.weight_files import WeightFiles, canonical_names

Edit = Callable[[Tensor], Tensor]  # it may write over its argument

_VALUE_HEAD = "v_head."  # TRL's. It has no part in the logits, which are all that a GGUF gives.


@dataclass(frozen=True)
class Part:
    """A parameter, or the gate or up half of one in which experts have them fused."""

    parameter: str
    saved_as: str  # its name in the checkpoint
    shape: torch.Size
    edit: Edit | None
    half: int | None


class ModelWeights:
    """All names and shapes are checked first, before anything is written."""

    def __init__(
        self,
        checkpoint: WeightFiles,
        meta_model: CausalLM,
        edits: Mapping[str, Edit] | None = None,
        removed_layers: Sequence[int] = (),
        cut_short: bool = False,
    ) -> None:
        """It takes the layers out of `meta_model`. `cut_short` allows layers past the config's."""
        self._checkpoint, whole = checkpoint, list(_unfused(meta_model))
        saved_names = canonical_names([name for _, name, _, _ in whole])
        shapes = {saved: shape for saved, (_, _, shape, _) in zip(saved_names, whole, strict=True)}
        require_model(checkpoint, meta_model.config, shapes, cut_short, (GATES, _VALUE_HEAD))
        saved_as = {
            (w, half): saved for saved, (w, _, _, half) in zip(saved_names, whole, strict=True)
        }
        by_weight = {meta_model.get_parameter(name): edit for name, edit in (edits or {}).items()}

        if removed_layers:
            remove_layers(meta_model, removed_layers)
        names = {weight: name for name, weight in meta_model.named_parameters()}
        self.parts = {
            name: Part(names[weight], saved_as[weight, half], shape, by_weight.get(weight), half)
            for weight, name, shape, half in _unfused(meta_model)
        }

    def read(self, part: Part) -> Tensor:
        """A new fp32 tensor."""
        weight = self._checkpoint.read(part.saved_as, part.shape)
        return part.edit(weight) if part.edit else weight

    def as_parameter(self, parameter: str, shape: Sequence[int], device: torch.device) -> Tensor:
        halves = [self.read(part) for part in self.parts.values() if part.parameter == parameter]
        return (halves[0] if len(halves) == 1 else torch.cat(halves, dim=1)).to(device)


def _unfused(model: CausalLM) -> Iterator[tuple[nn.Parameter, str, torch.Size, int | None]]:
    """Yields each part's parameter, its own name and shape, and which half it is."""
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for half, rows in enumerate(parameter.chunk(2, dim=1)):
                own = name.replace("gate_up_proj", ("gate_proj.weight", "up_proj.weight")[half])
                yield parameter, own, rows.shape, half
        else:
            yield parameter, name + ".weight" * name.endswith("_proj"), parameter.shape, None
