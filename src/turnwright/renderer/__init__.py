"""Rendering of a request to prompt segments with a vendor's Jinja template."""
