# The recipe of docs/gateskip.md. The budget falls over the first 15% of any run, and the noise
# fades over the next 20%.
mask_in_training: true
mask_gradient: sampled
sparsity_lambda: 0.0
bias_init: 4.0
stand_in_share: 0.125
steadiness: 200.0
noise: 0.4
priming_tokens: ${by_machine:{cpu:2048, gpu:32768}}
distill_weight: 0.5
budget_end: 0.8
budget_warmup_steps: ${share_of:0.15,${train.steps}}
noise_steps: ${share_of:0.2,${train.steps}}
