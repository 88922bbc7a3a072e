"""Fingerprints a block of library code, so that its graph can be found with no tracing."""
