"""The decoder and the causal language model."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel, initialization
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from megaplug.models.experts.routing import pooled_balance_loss
from megaplug.models.k2_horizon.attention import Attention
from megaplug.models.k2_horizon.configuration import K2HorizonConfig
from megaplug.models.k2_horizon.experts import (
    FeedForward,
    K2HorizonRouter,
    SparseFeedForward,
    StackedLinear,
    unbiased,
)
from megaplug.models.k2_horizon.layers import GroupedRMSNorm, Rotation
from megaplug.models.positions import real_positions

# What this release of transformers calls the KV cache. The models take it under either name.
_FIELDS = {field.name for field in dataclasses.fields(MoeModelOutputWithPast)}
CACHE = "cache" if "cache" in _FIELDS else "past_key_values"


def _norm(config: K2HorizonConfig) -> GroupedRMSNorm:
    return GroupedRMSNorm(config.hidden_size, config.layernorm_num_groups, config.rms_norm_eps)


class K2HorizonDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: K2HorizonConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = _norm(config)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = _norm(config)
        self.mlp = (
            SparseFeedForward(config)
            if layer in config.sparse_layers
            else FeedForward(config, config.intermediate_size, unbiased)
        )

    def forward(self, hidden: Tensor, **kwargs: Any) -> Any:
        cache = kwargs.pop(CACHE)  # the name under which recomputation knows to withhold it
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), cache=cache, **kwargs)[0]
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class K2HorizonPreTrainedModel(PreTrainedModel):
    config: K2HorizonConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = True
    _no_split_modules: ClassVar = ["K2HorizonDecoderLayer"]
    # In bf16, a bias of 0.5 is too coarse to choose between close experts.
    _keep_in_fp32_modules_strict: ClassVar = ["mlp.gate.bias", "v_router.bias"]
    _can_record_outputs: ClassVar = {
        "router_logits": OutputRecorder(K2HorizonRouter, index=0, layer_name="gate"),
        "hidden_states": K2HorizonDecoderLayer,
        "attentions": Attention,
    }

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, K2HorizonRouter | StackedLinear):
            initialization.normal_(module.weight, std=self.config.initializer_range)
        if isinstance(module, K2HorizonRouter) and module.bias is not None:
            initialization.zeros_(module.bias)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Writes a tensor for each expert, however the checkpoint that was loaded had them."""
        self._weight_conversions = None
        return super().save_pretrained(*args, **kwargs)


class K2HorizonDecoder(K2HorizonPreTrainedModel):
    def __init__(self, config: K2HorizonConfig) -> None:
        config.check()
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.rotation = Rotation(config)
        self.layers = nn.ModuleList(
            K2HorizonDecoderLayer(config, layer) for layer in range(config.num_hidden_layers)
        )
        self.norm = _norm(config)
        self.gradient_checkpointing = False
        self.post_init()

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds.")
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)

        windowed = self.config.sliding_window is not None
        mask = (create_sliding_window_causal_mask if windowed else create_causal_mask)(
            config=self.config,
            inputs_embeds=hidden,
            attention_mask=attention_mask,
            position_ids=position_ids,  # only a caller's can mark packed documents
            **{CACHE: cache},
        )
        if position_ids is None:
            cached = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(hidden.shape[1], device=hidden.device)[None] + cached
        angles = self.rotation(position_ids, hidden.dtype)

        for layer in self.layers:
            hidden = layer(
                hidden,
                angles=angles,
                mask=mask,
                use_cache=cache is not None,
                position_ids=position_ids,
                **{CACHE: cache},
                **kwargs,
            )
        return MoeModelOutputWithPast(last_hidden_state=self.norm(hidden), **{CACHE: cache})


class K2HorizonForCausalLM(K2HorizonPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: K2HorizonConfig) -> None:
        super().__init__(config)
        self.model = K2HorizonDecoder(config)
        self.lm_head = unbiased(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Any = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        decoded = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            cache=past_key_values if cache is None else cache,
            **kwargs,
        )
        hidden = decoded.last_hidden_state
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(hidden[:, kept])

        loss = aux_loss = None
        if decoded.router_logits:
            real = real_positions(attention_mask, hidden)
            aux_loss = pooled_balance_loss(
                decoded.router_logits, self.config.num_experts_per_tok, real.flatten()
            )
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
            if aux_loss is not None:
                loss = loss + self.config.router_aux_loss_coef * aux_loss
        return MoeCausalLMOutputWithPast(
            loss=loss,
            aux_loss=aux_loss,
            logits=logits,
            hidden_states=decoded.hidden_states,
            attentions=decoded.attentions,
            router_logits=decoded.router_logits,
            **{CACHE: decoded.get(CACHE)},
        )
