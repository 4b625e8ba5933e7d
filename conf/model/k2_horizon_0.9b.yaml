# The publisher's weights. With model.model_name_or_path=null, a new model of the same shape.
defaults:
  - k2_horizon
  - _self_

model_name_or_path: IFM/K2-Horizon-0.9B
scratch_config:
  vocab_size: 64256
  hidden_size: 1536
  num_hidden_layers: 28
  intermediate_size: 5120
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 64
  query_key_norm: false
  layernorm_num_groups: 1
  max_position_embeddings: 131072
  rope_parameters:
    rope_type: yarn
    rope_theta: 1.0e+6
    factor: 16.0
    original_max_position_embeddings: 8192
    beta_fast: 128.0
    beta_slow: 4.0
  num_experts: 0
