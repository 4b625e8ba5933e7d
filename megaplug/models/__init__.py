"""Loading transformers models, and finding their parts by structure."""
