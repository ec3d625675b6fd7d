"""From text and messages to token ids, and from sampled tokens to a reply.

`Tokenizer` is built on `tokenizers` and `templates`, `constraints` on it, and `replies` on all of those.
"""
