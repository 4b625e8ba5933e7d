# In a CPU's few steps, the rate of `sampled` makes the weights worse.
defaults:
  - sampled
  - _self_

lr: ${by_machine:{cpu:1e-4, gpu:2.5e-4}}
