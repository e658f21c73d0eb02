"""Stored runs: their format, their store, and the traces and tables that are made from them."""
