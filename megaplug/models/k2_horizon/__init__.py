"""K2-Horizon, which transformers does not have. Importing this registers the Auto classes."""

import re
from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import MergeModulelist, WeightConverter

from megaplug.errors import ModelError
from megaplug.models.k2_horizon.configuration import K2HorizonConfig
from megaplug.models.k2_horizon.model import K2HorizonDecoder, K2HorizonForCausalLM

__all__ = ["K2HorizonConfig", "K2HorizonDecoder", "K2HorizonForCausalLM"]

# The publisher's checkpoints have a tensor for each expert, where the model has one stack.
_PER_EXPERT = (
    "mlp.experts.*.gate_proj.weight",
    "mlp.experts.*.up_proj.weight",
    "mlp.experts.*.down_proj.weight",
    "self_attn.v_experts.*.weight",
)


class _NumberedExperts(WeightConverter):
    """transformers stacks the experts in the order in which they come, whatever their numbers."""

    def add_tensor(
        self, target_key: str, source_key: str, source_pattern: str, future: Any
    ) -> None:
        place = len(self.collected_tensors.get(source_pattern, ()))
        if (number := re.search(r"experts\.(\d+)\.", source_key)) and int(number[1]) != place:
            raise ModelError(f"The checkpoint has {source_key} where expert {place} should be.")
        super().add_tensor(target_key, source_key, source_pattern, future)


AutoConfig.register(K2HorizonConfig.model_type, K2HorizonConfig, exist_ok=True)
AutoModel.register(K2HorizonConfig, K2HorizonDecoder, exist_ok=True)
AutoModelForCausalLM.register(K2HorizonConfig, K2HorizonForCausalLM, exist_ok=True)
# Under a class name that only we use. The model type would also catch the publisher's own classes.
register_checkpoint_conversion_mapping(
    K2HorizonDecoder.__name__,
    [
        _NumberedExperts(name, name.replace(".*", ""), operations=[MergeModulelist(dim=0)])
        for name in _PER_EXPERT
    ],
    overwrite=True,
)
