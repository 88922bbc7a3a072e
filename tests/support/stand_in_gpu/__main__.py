"""Runs Python on the stand-in GPU, with Python's own arguments. With `--or-skip` first, being unable to is no error."""

import os
import sys

from stand_in_gpu import environment, why_unavailable

may_skip = sys.argv[1:2] == ["--or-skip"]
if reason := why_unavailable():
    print(f"{'skipped' if may_skip else 'error'}: {reason}.", file=sys.stderr)
    sys.exit(not may_skip)
os.execve(sys.executable, [sys.executable, *sys.argv[1 + may_skip :]], environment())
