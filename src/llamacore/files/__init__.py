"""Getting a model: local files, the Hub, conversion and the cache."""
