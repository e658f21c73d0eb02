"""People's feedback, from the journal to its trace. Start at `desk.py`."""
