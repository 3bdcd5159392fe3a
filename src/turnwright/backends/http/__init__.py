"""HTTP clients for engines and endpoints."""
