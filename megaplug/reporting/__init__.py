"""The run folder, which is the record, and its views: the console and W&B."""
