"""The JSON views of a record. All decoding and diffing happens here, when the page asks for it."""
