"""Images as users give them, and the positions that they take among tokens."""
