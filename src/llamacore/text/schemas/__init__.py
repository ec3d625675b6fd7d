"""JSON Schemas: their parts, and those of Python's types."""
