"""Everything between the journal and the exporter that does I/O or reads a clock. Start at `loop.py`."""
