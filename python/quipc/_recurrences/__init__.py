"""Linear attention, state-space scans and their short convolutions."""
