"""What `tracegrade report` says about stored results: how good, for whom bad, why, and whether to believe the judge."""
