"""Runs one block: finds its graph, and calls that directly or as a CUDA graph."""
