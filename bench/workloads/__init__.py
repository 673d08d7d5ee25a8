"""The models, losses and batches that are timed, as a user would write them. Weights and inputs are random."""
