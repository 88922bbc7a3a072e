"""`hotblocks explain`: files, standard input, and what it refuses."""

import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from hotblocks.cli import main
from hotblocks.failures import explaining

LOG = Path(__file__).parents[1] / "failures" / "logs" / "13-no-speedup.log"


def pipe_in(monkeypatch, data, *, is_terminal=False):
    stdin = io.TextIOWrapper(io.BytesIO(data))
    stdin.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdin", stdin)


def refusal(capsys, *words):
    assert main(["explain", *map(str, words)]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    return err


def test_it_answers_without_importing_torch():
    program = "import sys, hotblocks.cli as c; sys.exit(c.main(['explain']) or 'torch' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", program], input=LOG.read_bytes(), capture_output=True, check=True)
    assert run.stdout.startswith(b"cudagraph-skipped (warning)")
    assert b"/srv/turbo/net.py:35 in sinusoid" in run.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_and_a_pipe_give_the_same_json_in_any_encoding(encoding, tmp_path, monkeypatch, capsys):
    text = LOG.read_text(encoding="utf-8")
    (tmp_path / "log").write_bytes(data := text.encode(encoding, "replace"))
    pipe_in(monkeypatch, data)
    for source in (tmp_path / "log", "-"):
        assert main(["explain", str(source), "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == explaining.explain(text).to_dict()


def test_finding_nothing_is_no_failure(monkeypatch, capsys):
    pipe_in(monkeypatch, b"")
    assert main(["explain"]) == 0
    assert "No compile fault was recognised" in capsys.readouterr().out


def test_markup_stays_text(monkeypatch, capsys):
    line = "skipping cudagraphs due to [bold]a[/bold] </script> [link=x]:smile:"
    pipe_in(monkeypatch, line.encode())
    main(["explain"])
    assert line in capsys.readouterr().out
    pipe_in(monkeypatch, line.encode())
    main(["explain", "--json"])
    out = capsys.readouterr().out
    assert "<" not in out and json.loads(out)["findings"][0]["evidence"] == line


def test_a_terminal_gets_a_hint_unless_it_asks_to_paste(monkeypatch, capsys):
    pipe_in(monkeypatch, LOG.read_bytes(), is_terminal=True)
    assert "| hotblocks explain" in refusal(capsys)
    assert main(["explain", "-"]) == 0


def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, capsys):
    assert "No such file" in refusal(capsys, tmp_path / "absent.log")
    assert "Cannot read" in refusal(capsys, tmp_path)
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOG.read_bytes()))
    assert "unpack it" in refusal(capsys, tmp_path / "log.gz")


def test_a_log_past_the_limit_is_refused(tmp_path, monkeypatch, capsys):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(256 * 1024**2 + 1)
    assert "over 256 MB" in refusal(capsys, tmp_path / "log")
    monkeypatch.setattr(explaining, "LARGEST_LOG", 100)
    pipe_in(monkeypatch, b"x" * 1000)
    assert "Standard input is over" in refusal(capsys)
    assert sys.stdin.buffer.tell() == 101
