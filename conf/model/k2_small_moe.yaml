# The small dense model, with experts after its first layer.
defaults:
  - k2_small_dense
  - _self_

loss_cfg:
  router_aux_loss_coef: 0.01
  router_aux_loss_type: per_router
  router_bias_update_rate: 0.001
scratch_config:
  num_experts: 16
  num_experts_per_tok: 2
  num_shared_experts: 1
  moe_intermediate_size: 256
  mlp_only_layers: [0]
  router_score_func: sigmoid
  moe_gate_bias: true
  norm_topk_prob: true
  router_scaling_factor: 2.5
