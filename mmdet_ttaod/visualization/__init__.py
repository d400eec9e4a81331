"""Draws detections."""
