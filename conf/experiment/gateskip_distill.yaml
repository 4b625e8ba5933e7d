# @package _global_
# SmolLM2-135M learns to skip and otherwise to stay as it is: it is distilled from its dense self,
# mostly on text that it writes.
defaults:
  - gateskip
  - _self_

model:
  freeze: [embedding]

train:
  steps: ${by_machine:{cpu:20, gpu:500}}
  batch_size: ${by_machine:{cpu:4, gpu:64}}

gateskip:
  distill_weight: 1.0
  generated_rows: ${by_machine:{cpu:16, gpu:16384}}

export:
  recover_teacher: exported
  recover_rows: ${by_machine:{cpu:0, gpu:2048}}
  recover_distill_weight: 1.0
