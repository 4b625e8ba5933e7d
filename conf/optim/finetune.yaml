lr: 2e-4
gate_lr: 3e-3
schedule: cosine
warmup_steps: ${share_of:0.05,${train.steps}}
