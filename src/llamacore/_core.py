"""Stands in for the compiled engine, which Python prefers to this file wherever it has been built."""

raise ImportError("llamacore's engine is not built for this Python. In the checkout, run: pip install .")
