# A small K2-Horizon to train from scratch. Its widths are multiples of 256, as K-quants need.
defaults:
  - k2_horizon
  - _self_

scratch_config:
  vocab_size: 8192
  hidden_size: 256
  num_hidden_layers: 6
  intermediate_size: 768
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 64
  layernorm_num_groups: 2
  max_position_embeddings: 1024
  tie_word_embeddings: true
  num_experts: 0
