"""Chat mode: attempts that read deltas from a chat endpoint, and retry the complete request."""
