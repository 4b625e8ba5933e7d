# @package _global_
# A small K2-Horizon with value experts learns English from scratch, on the State of the Union
# addresses. model=k2_small_dense and model=k2_small_moe run the same job on its siblings.
defaults:
  - override /model: k2_small_mova
  - override /gateskip: model_wide
  - override /optim: pretrain

data:
  train: sotu
  seq_len: ${by_machine:{cpu:128, gpu:512}}

train:
  steps: ${by_machine:{cpu:200, gpu:1000}}
  batch_size: ${by_machine:{cpu:8, gpu:32}}

# A new model comes to depend on how its gates vary, and the GGUF has only their means. So the gates
# stay near 1 and learn slowly.
optim:
  gate_lr: 1e-4

gateskip:
  bias_init: 5.0
  sparsity_lambda: 0.1
  calibration_rows: ${by_machine:{cpu:64, gpu:192}}

eval:
  max_rows: ${by_machine:{cpu:128, gpu:2048}}

generate:
  prompts:
    - "Fellow citizens, the state of our Union is"
    - "In the year to come, I ask the Congress to"
  max_new_tokens: 48

export:
  dtype: f32
