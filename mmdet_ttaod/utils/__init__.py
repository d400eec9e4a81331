"""Errors, logging, storage and other code that every layer uses."""
