"""What every layer may use: other packages' private names, reports of progress, and ways to make CPython faster."""
