# Adapters start from zero, and need a higher rate than weights do.
defaults:
  - sampled
  - _self_

lr: ${if_true:${oc.select:lora.enabled,false},1e-3,2.5e-4}
