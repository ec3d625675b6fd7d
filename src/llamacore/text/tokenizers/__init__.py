"""The kinds of tokenizer that a GGUF file can name, and what they share."""
