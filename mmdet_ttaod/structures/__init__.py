"""The data structures that detectors, components and the engine exchange."""
