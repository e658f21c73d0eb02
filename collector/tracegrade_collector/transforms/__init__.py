"""Transforms see every span and log record, sampled or not, on the way in or out."""
