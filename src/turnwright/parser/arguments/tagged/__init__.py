"""The tagged argument format. `scanner` finds where each value ends, and `reader` converts it to JSON."""
