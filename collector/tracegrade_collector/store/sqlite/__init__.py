"""The store of a single collector: one partition, in `journal.db`."""
