"""The implementation of `turnwright launch`, which runs a coding agent against a private server."""
