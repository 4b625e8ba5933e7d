lr: 2e-3
weight_decay: 0.1
schedule: cosine
warmup_steps: ${share_of:0.05,${train.steps}}
