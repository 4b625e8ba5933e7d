# The publisher's weights. With model.model_name_or_path=null, a new model of the same shape.
defaults:
  - k2_horizon
  - _self_

model_name_or_path: IFM/K2-Horizon-7B
scratch_config:
  vocab_size: 250624
  hidden_size: 4096
  num_hidden_layers: 36
  intermediate_size: 12288
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  query_key_norm: false
  layernorm_num_groups: 4
  max_position_embeddings: 524288
  rope_parameters: {rope_type: default, rope_theta: 1.0e+7}
  num_experts: 0
