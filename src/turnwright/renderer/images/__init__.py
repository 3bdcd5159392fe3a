"""Loading, validation and token counting for a request's images."""
