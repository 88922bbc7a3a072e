"""`hotblocks bench`: one denoising step under eager, torch.compile and hotblocks, each in a process of its own."""
