"""Multi-turn scoring. Turns are stored by service and session id, and scored together once they go idle."""
