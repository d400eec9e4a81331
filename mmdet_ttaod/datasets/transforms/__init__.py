"""Transforms that load, corrupt and resize images."""
