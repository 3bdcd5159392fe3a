"""The public Python API that the package root exports. All other modules are private."""
