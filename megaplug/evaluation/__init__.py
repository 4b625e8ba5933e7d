"""Held-out perplexity, and text generation."""
