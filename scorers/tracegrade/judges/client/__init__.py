"""Calls chat models, within each provider's limits and at the least cost."""
