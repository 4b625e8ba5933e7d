# The publisher's weights. With model.model_name_or_path=null, a new model of the same shape.
# Its norm groups and rotary size are unknown to us and left at their defaults, and its rope_theta
# is that of its siblings.
defaults:
  - k2_horizon
  - _self_

model_name_or_path: IFM/K2-Horizon-32B
scratch_config:
  vocab_size: 250624
  hidden_size: 5120
  num_hidden_layers: 64
  intermediate_size: 26624
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  query_key_norm: false
  max_position_embeddings: 524288
  rope_parameters: {rope_type: default, rope_theta: 1.0e+7}
  num_experts: 0
