# @package _global_
# Supervised fine-tuning: SmolLM2-135M-Instruct learns the assistant's turns of the chats in
# data.train. With gateskip.enabled=true it learns to skip as well.
defaults:
  - override /model: smollm2_135m
  - override /gateskip: sampled
  - override /optim: sft

model:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: null
  seq_len: ${by_machine:{cpu:512, gpu:1024}}
  packing: true
  chat: true

train:
  steps: ${by_machine:{cpu:80, gpu:null}}  # null is three epochs
  batch_size: ${by_machine:{cpu:1, gpu:8}}
  micro_batch_size: ${by_machine:{cpu:1, gpu:null}}

gateskip:
  enabled: false
  distill_weight: 0.0  # the model as given does not know the new replies
  calibration_rows: ${by_machine:{cpu:16, gpu:192}}

eval:
  max_rows: ${by_machine:{cpu:16, gpu:256}}
  every: ${share_of:0.2,${train.steps}}

generate:
  chat: true
  prompts:
    - "A box holds 12 eggs. Ann buys 3 boxes and uses 7 eggs. How many are left?"
  temperature: 0
  max_new_tokens: 96
