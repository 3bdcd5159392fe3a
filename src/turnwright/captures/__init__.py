"""Captures of faulty turns, which can be replayed without an engine or a checkpoint."""
