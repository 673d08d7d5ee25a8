"""What every layer may use: other packages' private names, and reports of progress."""
