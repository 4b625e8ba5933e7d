# @package _global_
# SmolLM2-135M learns to skip and otherwise stays as it is. Only its gates and their stand-ins are
# trained, toward its dense self, mostly on text that it writes.
defaults:
  - gateskip
  - _self_

model:
  freeze: [embedding]  # in a recovery too

train:
  steps: ${by_machine:{cpu:20, gpu:1500}}
  batch_size: ${by_machine:{cpu:4, gpu:32}}

gateskip:
  freeze_model: true
  distill_weight: 1.0
  generated_rows: ${by_machine:{cpu:16, gpu:16384}}
  # The budget rises, so that the one model has learned all budgets from here on.
  budget_start: 0.65
  budget_warmup_steps: ${share_of:0.85,${train.steps}}
  noise_steps: ${share_of:0.1,${train.steps}}

export:
  recover_teacher: exported
  recover_rows: ${by_machine:{cpu:0, gpu:2048}}
  recover_distill_weight: 1.0
