"""What the collector asks of the operating system: child processes, limits on CPU time, memory, and tuning."""
