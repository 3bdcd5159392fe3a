"""Models: a loaded checkpoint, its family, and the detection of unknown formats."""
