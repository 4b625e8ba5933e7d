# What every K2-Horizon size shares. Choose one of the sizes beside this file.
attn_implementation: sdpa
enable_chunk_loss: true
loss_cfg:
  loss_type: per_token_loss
scratch_config:
  model_type: k2_horizon
