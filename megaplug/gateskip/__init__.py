"""GateSkip: learned gates that let a token skip an attention or MLP branch."""
