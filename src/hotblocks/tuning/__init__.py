"""`hotblocks tune`: the search for lossy settings, and its files. Only the runner imports torch."""
