"""State files: safetensors for tensors and JSON for the rest. docs/state-format.md describes them."""
