"""`python -m hotblocks`."""

from hotblocks.cli import main

raise SystemExit(main())
