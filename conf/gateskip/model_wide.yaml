# Gates that are ranked by their penalty, with no teacher. The budget falls over the first 40% of any run.
sparsity_lambda: 1.0
bias_init: 3.0
flop_weighted_penalty: true
mask_in_training: true
budget_end: 0.8
budget_warmup_steps: ${share_of:0.4,${train.steps}}
