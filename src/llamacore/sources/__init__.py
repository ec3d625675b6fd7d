"""Finding a model: local paths, the Hugging Face Hub, and the cache of converted models."""
