"""Detection of serving faults in an endpoint or a checkpoint. It shares no parser with the server."""
