"""What every layer may use: other packages' private names, reports of progress, and the count of cores."""
