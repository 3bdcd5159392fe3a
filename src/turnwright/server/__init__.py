"""The HTTP server: routes, access control, streaming, cancellation, metrics and worker processes."""
