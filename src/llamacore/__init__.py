"""Run GGUF language models."""
