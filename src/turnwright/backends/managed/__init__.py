"""Child processes that Turnwright owns, and the llama-server that it starts for a GGUF."""
