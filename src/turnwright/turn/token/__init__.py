"""Token mode: attempts that read token ids from an engine, and resume from a prefix of them."""
