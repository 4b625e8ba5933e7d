# The small MoE model, with value experts and the attention gate of the 36B.
defaults:
  - k2_small_moe
  - _self_

scratch_config:
  mova_num_experts: 8
  mova_num_experts_per_tok: 2
  attention_gate_func: softplus
