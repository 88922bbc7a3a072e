"""Making pictures from a `Request`: what `generate`, `tune` and `cache warm` share. It imports nothing of typer's."""
