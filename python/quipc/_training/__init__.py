"""`compile`, `export` and the trainer, which chooses and compiles the programs for each call."""
