"""The built-in model families. `turnwright.models.registry` lists them."""
