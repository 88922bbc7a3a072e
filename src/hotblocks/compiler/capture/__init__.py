"""Traces a block that has foreign code in it, with Dynamo."""
