"""Heuristics for tool calls that are malformed, quoted, or in another family's format."""
