"""The trainer's own callbacks, one a file. `megaplug.callback` says what they may do."""
