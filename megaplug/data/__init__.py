"""From text files to batches of token rows."""
