"""The instance memory of TTAOD-F, with enhancement and hallucination."""
