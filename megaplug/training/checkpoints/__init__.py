"""Checkpoints: their folders, their tensors, what they hold of a run, and when they are made."""
