"""The commands: compose and check the config, start ranks, and run the stages in order."""
