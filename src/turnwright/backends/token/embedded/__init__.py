"""The embedded engine: a Llama or SmolLM3 checkpoint on ONNX Runtime, in this process."""

import os

# ONNX Runtime reads this on import. Its opt-out function can only be called after the first event is sent.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
