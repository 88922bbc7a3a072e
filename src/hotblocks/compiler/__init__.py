"""Turns a block and a call into a stored graph: trace, rewrite, build, check and store."""
