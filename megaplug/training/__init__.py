"""The FSDP2 trainer: sharding, the optimizer, the loop and its callbacks."""
