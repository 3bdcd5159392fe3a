"""Storage between requests, for tool-call reasoning and Responses API responses."""
