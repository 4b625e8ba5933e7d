# @package _global_
# SmolLM2-135M learns to skip a fifth of its compute, on the State of the Union addresses.
defaults:
  - override /model: smollm2_135m
  - override /gateskip: sampled
  - override /optim: gentle

data:
  train: sotu
  seq_len: ${by_machine:{cpu:128, gpu:512}}

train:
  steps: ${by_machine:{cpu:20, gpu:400}}
  batch_size: ${by_machine:{cpu:4, gpu:24}}
  micro_batch_size: ${by_machine:{cpu:2, gpu:null}}

gateskip:
  calibration_rows: ${by_machine:{cpu:16, gpu:192}}

eval:
  max_rows: ${by_machine:{cpu:24, gpu:2048}}

generate:
  prompts:
    - "Fellow citizens, the state of our Union is"
    - "In the year to come, I ask the Congress to"
  max_new_tokens: 48

export:
  architecture: both
  dtype: ${by_machine:{cpu:q8_0, gpu:iq4_nl}}
  # After a CPU's few steps, nothing beats dropping the gates.
  recover_steps: ${by_machine:{cpu:null, gpu:400}}
  # Text that the starting model writes gives back what the training has made it forget.
  recover_teacher: training
  recover_rows: ${by_machine:{cpu:0, gpu:null}}
  recover_distill_weight: 0.5
  heal_steps: ${by_machine:{cpu:20, gpu:null}}
