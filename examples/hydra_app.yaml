defaults:
  - megaplug/model: smollm2_135m
  - megaplug/gateskip: model_wide
  - megaplug/optim: finetune
  - _self_

train:
  steps: 5  # the groups' schedules are shares of it
