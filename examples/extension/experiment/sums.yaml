# @package _global_
# megaplug train --config-dir examples/extension +experiment=sums
defaults:
  - gateskip
  - _self_

data:
  train:
    _target_: sums.problems
    count: 2000
  packing: true

callbacks:
  best:
    _target_: sums.BestSoFar
    key: train/ce

generate:
  prompts: ["12 + 30 ="]
