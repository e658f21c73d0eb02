"""What a run's results come to: metrics, gates and paired statistics."""
