"""From text and messages to token ids, and back. `llamacore.Tokenizer` is the public face."""
