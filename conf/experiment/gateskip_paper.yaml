# @package _global_
# The paper's gates and loss, on the text and the steps of gateskip_distill.
defaults:
  - gateskip_distill
  - override /gateskip: paper
  - _self_

gateskip:
  distill_weight: 0.0
  budget_start: 1.0
  budget_warmup_steps: ${share_of:0.4,${train.steps}}
