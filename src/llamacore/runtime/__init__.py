"""A loaded model at work: requests become jobs, and one scheduler batches the jobs into the engine's steps."""
