"""The folder on disk in which compiled graphs are kept."""
