defaults:
  - model: smollm2_135m
  - gateskip: model_wide
  - optim: finetune
  - _self_

train:
  steps: 5  # the groups' schedules are shares of it
