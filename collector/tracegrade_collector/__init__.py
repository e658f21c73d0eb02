"""The collector: receiver, journal, assembler, processors and exporter."""
