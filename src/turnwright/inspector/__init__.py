"""The request inspector: in-memory records of recent requests, and the web page that shows them."""
