model_name_or_path: HuggingFaceTB/SmolLM2-135M
attn_implementation: sdpa
enable_chunk_loss: true
loss_cfg:
  loss_type: per_token_loss
