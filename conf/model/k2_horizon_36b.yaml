# The publisher's weights. With model.model_name_or_path=null, a new model of the same shape.
defaults:
  - k2_horizon
  - _self_

model_name_or_path: IFM/K2-Horizon-MoVA-36B-A4B
loss_cfg:
  router_aux_loss_coef: 1.0e-3
scratch_config:
  vocab_size: 250624
  hidden_size: 2560
  num_hidden_layers: 48
  intermediate_size: 6144
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  query_key_norm: false
  layernorm_num_groups: 2
  max_position_embeddings: 524288
  rope_parameters: {rope_type: default, rope_theta: 1.0e+7}
  num_experts: 100
  moe_intermediate_size: 768
  num_experts_per_tok: 8
  num_shared_experts: 1
  mlp_only_layers: [0, 1, 2]
  router_score_func: sigmoid
  moe_gate_bias: true
  norm_topk_prob: true
  router_scaling_factor: 2.5
  mova_num_experts: 64
  mova_num_experts_per_tok: 4
  attention_gate_func: softplus
