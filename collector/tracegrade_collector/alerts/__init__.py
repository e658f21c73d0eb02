"""Notices a rise in a scorer's failures, and says so. Start at `service.py`."""
