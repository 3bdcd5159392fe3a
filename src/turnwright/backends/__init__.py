"""Backends: each turns a `Request` into events. One drives an engine by ids, and one a chat endpoint."""
