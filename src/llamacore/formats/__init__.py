"""Reading and writing files: GGUF, text, and atomic replacement."""
