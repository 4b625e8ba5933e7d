# Laitenberger et al. (arXiv 2510.13876): vector gates, and the same budget for every branch.
kind: vector
mask_in_training: true
sparsity_lambda: 0.1
bias_init: 5.0
budget_end: 0.8
budget_warmup_steps: ${share_of:0.4,${train.steps}}
