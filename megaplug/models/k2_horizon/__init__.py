"""K2-Horizon, which transformers does not have. Importing this registers the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import MergeModulelist, WeightConverter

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

AutoConfig.register(K2HorizonConfig.model_type, K2HorizonConfig, exist_ok=True)
AutoModel.register(K2HorizonConfig, K2HorizonDecoder, exist_ok=True)
AutoModelForCausalLM.register(K2HorizonConfig, K2HorizonForCausalLM, exist_ok=True)
# Under a class name that only we use. The model type would also catch the publisher's own classes.
register_checkpoint_conversion_mapping(
    K2HorizonDecoder.__name__,
    [
        WeightConverter(name, name.replace(".*", ""), operations=[MergeModulelist(dim=0)])
        for name in _PER_EXPERT
    ],
    overwrite=True,
)
