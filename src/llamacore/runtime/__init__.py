"""A loaded model at work: requests become jobs, which one scheduler batches into the engine's steps."""
