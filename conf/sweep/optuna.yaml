# @package _global_
# Optuna looks for the learning rates with the lowest held-out perplexity. The budget stays as it is:
# the highest would always win. It needs the optuna extra.
defaults:
  - override /hydra/sweeper: optuna

sweep:
  objective: eval/perplexity

export:
  enabled: false

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 16
    n_jobs: 1
    max_failure_rate: 1.0
    sampler:
      seed: 0  # so that a stopped sweep asks for the same jobs again, and finds them finished
      n_startup_trials: 6
    params:
      optim.lr: tag(log, interval(3e-5, 1e-3))
      optim.gate_lr: tag(log, interval(1e-4, 1e-2))
