"""Endpoint checks, with one module per topic."""
