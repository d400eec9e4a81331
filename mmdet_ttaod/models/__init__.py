"""The adapter, its components, the detector wrappers and model editing."""
