"""The one owner of every assembled trace. Nothing here does I/O or reads a clock. Start at `table.py`."""
