"""A model as a K2-Horizon GGUF, and the check that llama.cpp computes what we do."""
