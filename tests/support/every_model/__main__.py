"""Check tiny models against eager, and write the table in docs/models.md. Run it from tests/."""

import argparse
import json
import multiprocessing
import os
import threading
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from every_model import RECIPES, table
from every_model.check import check_by_name, heading, problems, versions

ROOT = Path(__file__).parents[3]


def main(arguments=None):
    options = _parse(arguments)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("HOTBLOCKS_CACHE", str(options.results.parent / "store"))
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")  # for the workers
    names = options.names or list(RECIPES)
    done = (
        set() if options.again else {row["name"] for row in _read(options.results) if row["backend"] == options.backend}
    )
    waiting, lock = deque(name for name in names if name not in done), threading.Lock()

    def record(row):
        with lock, options.results.open("a") as file:
            file.write(json.dumps(row) + "\n")
            print(f"{row['name']} ({row.get('seconds', 0)} s): {'; '.join(problems(row)) or 'passes'}", flush=True)

    with ThreadPoolExecutor(options.jobs) as threads:
        try:
            for job in [threads.submit(_work, waiting, options.backend, record) for _ in range(options.jobs)]:
                job.result()
        finally:
            waiting.clear()  # so that Ctrl-C starts no more
    rows = _read(options.results)
    try:
        table.write(options.page, rows)
    except table.OtherVersionsError as error:
        raise SystemExit(f"The results are in {options.results}. {options.page} is unchanged: {error}") from None
    latest = {row["name"]: row for row in rows if row["backend"] == options.backend}
    passed = sum(not problems(latest[name]) for name in names)
    print(f"{passed} of {len(names)} pass. Wrote {options.page}.")


def _parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m every_model", description=__doc__)
    parser.add_argument("names", nargs="*", help="the models to check (default: all)")
    parser.add_argument("--backend", default="aoti", choices=["aoti", "inductor", "eager"])
    parser.add_argument("--jobs", type=int, default=1, help="worker processes, of one thread each")
    parser.add_argument("--again", action="store_true", help="check models that already have a result, too")
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "every-model" / "results.jsonl")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "models.md")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in RECIPES]:
        parser.error(f"no recipe for {', '.join(unknown)}. Choose from {', '.join(RECIPES)}.")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    return options


def _read(path):
    """Oldest first, and only those from the libraries that are installed now."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [row for row in rows if row["versions"] == versions()]


def _work(waiting, backend, record):
    """Keep one process busy. It lasts for many models, since Inductor is slow to start, and is replaced if it dies."""
    while waiting:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            while name := _take(waiting):
                try:
                    record(process.submit(check_by_name, name, backend).result())
                except BrokenProcessPool:
                    record(heading(name, backend) | {"error": "the worker process died"})
                    break


def _take(waiting):
    try:
        return waiting.popleft()
    except IndexError:
        return None


if __name__ == "__main__":
    main()
