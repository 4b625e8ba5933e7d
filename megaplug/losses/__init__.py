"""The chunked cross-entropy, and how a micro-batch's loss is scaled within a step."""
