"""The machine: its devices, cores and memory, and where a model runs."""
