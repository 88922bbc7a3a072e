"""What a model is made of: its components and their roles, its blocks, and the chain that stands in for `forward`."""
