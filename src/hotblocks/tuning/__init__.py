"""`hotblocks tune`: the search for lossy settings, and its files. Nothing here imports torch."""
