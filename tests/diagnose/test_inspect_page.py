import html
import json
import re
import runpy
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from inspected import folder, fresh_dynamo, report_in  # noqa: F401

import hotblocks
from hotblocks.diagnose.page import draw_page, listings
from hotblocks.diagnose.recorder.records import Compile, Dump, Place, Recording, Span
from hotblocks.diagnose.recorder.summary import summarise

# ruff: noqa: F811

MARKUP = "</pre></title><script>document.title='ran'</script><img src=x.png>\"'><b id=injected>{{7*7}}`<u>`"
SCRIPT = f"""\
import torch
def step(x, label):
    if x.sum() > len(label):  # {MARKUP}
        x = x + 1  # \u202e \x1b[31m
    return x
step.__code__ = step.__code__.replace(co_name="../<u>step")
step = torch.compile(step, backend="eager")
step(torch.ones(9), "<u>a")
step(torch.ones(9), "<u>bb")
raise ValueError({MARKUP * 3!r} + chr(0xd800))
"""
MEASURE = """<script>addEventListener("load", () => {
  document.querySelectorAll("details").forEach(details => details.open = true);
  const shown = selector => [...document.querySelectorAll(selector)].filter(node => node.offsetHeight);
  document.querySelectorAll(".tabs label")[1].click();
  parent.document.body.dataset[innerWidth < 500 ? "narrow" : "wide"] = JSON.stringify({
    ran: document.title == "ran", injected: document.querySelectorAll("#injected, img, u").length,
    fetched: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth - innerWidth,
    background: getComputedStyle(document.body).backgroundColor,
    headings: shown("h2").map(node => node.textContent), marked: shown(".here").map(node => node.textContent),
    tops: shown(".columns")[0] && [...shown(".columns")[0].children].map(node => node.offsetTop),
    pane: shown(".pane")[0].textContent});
})</script>"""


@pytest.fixture
def hostile_page(folder, tmp_path):
    script = tmp_path / "<img src=x.png>\"'&.py"
    script.write_text(SCRIPT, encoding="utf-8")
    with pytest.raises(ValueError, match="injected"), hotblocks.inspect(folder):
        runpy.run_path(str(script))
    assert report_in(folder)["counts"]["recompiles"] == 1
    assert {file.parent for file in tmp_path.rglob("*.py")} == {tmp_path, folder}
    return (folder / "index.html").read_text(encoding="utf-8")


def test_user_text_stays_text_and_nothing_is_fetched(hostile_page):
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda name, values: tags.append((name, dict(values))), text.append
    parser.feed(hostile_page)
    assert not {name for name, _ in tags} & {"script", "img", "u", "link", "iframe"}
    assert all(values["href"].startswith(("#", "./")) for name, values in tags if name == "a")
    assert not any("src" in values or values.get("id") == "injected" for _, values in tags)
    assert not re.search(r"url\(|@import|\x1b|\u202e", hostile_page)
    for shown in (f"len(label):  # {MARKUP}", f"ValueError: {MARKUP}", "<img src=x.png>\"'&.py:3", "'<u>bb'"):
        assert shown in "".join(text)


@given(
    st.lists(st.text(st.sampled_from("<>&\"'#/*\\ ai1(\u00e9"), max_size=20), max_size=4),
    st.sampled_from([".py", ".cpp"]),
)
def test_highlighting_changes_no_character(lines, suffix):
    drawn = listings._highlight(lines, suffix)
    assert [html.unescape(re.sub(r'<i class="\w">|</i>', "", str(line))) for line in drawn] == lines


@pytest.mark.slow
def test_a_huge_recording_gives_a_page_of_bounded_size():
    graph = "class GraphModule:\n" + '    add: "f32[8]" = torch.ops.aten.add.Tensor(a, b);  a = None\n' * 1000
    recording = Recording(began=0)
    for number in range(300):
        record = Compile(f"{number}/0", "torch.compile", "forward", Place("model.py", 1, "forward"))
        record.spans, record.dumps = [Span(number, 1, "tracing")], [Dump("captured_graph", f"{number}.py", graph)]
        recording.compiles.append(record)
    page = draw_page(summarise(recording, "big.py", None), recording.compiles)
    assert len(page) < 3_000_000
    assert "The 200 slowest of 300" in page
    assert "801 more lines are in" in page


@pytest.mark.parametrize(("scheme", "is_dark"), [(0, True), (1, False)])
def test_the_page_in_a_browser(hostile_page, tmp_path, scheme, is_dark):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("needs Chromium: apt install chromium")
    # The page's policy forbids any script, ours too. Without it, escaping has to hold alone.
    page, policies = re.subn(
        r'<meta http-equiv="Content-Security-Policy" content="default-src \'none\'[^>]*>', "", hostile_page
    )
    assert policies == 1
    frames = [f'<iframe width="{width}" srcdoc="{html.escape(page + MEASURE)}"></iframe>' for width in (1300, 380)]
    (tmp_path / "frames.html").write_text(
        f"<!DOCTYPE html><meta charset=utf-8><body>{''.join(frames)}", encoding="utf-8"
    )
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += [f"--blink-settings=preferredColorScheme={scheme}", (tmp_path / "frames.html").as_uri()]
    dom = subprocess.run([browser, *flags], capture_output=True, encoding="utf-8", timeout=300, check=True).stdout
    for width in ("wide", "narrow"):
        seen = json.loads(html.unescape(re.search(f'data-{width}="([^"]*)"', dom)[1]))
        assert (seen["ran"], seen["injected"], seen["fetched"]) == (False, 0, 0)
        assert seen["overflow"] <= 0
        assert (max(map(int, re.findall(r"\d+", seen["background"]))) < 64) == is_dark
        assert seen["headings"] == [
            "The program crashed",
            "What to fix",
            "In the source",
            "Compile time",
            "Source, graph and kernels",
        ]
        assert any(MARKUP in line for line in seen["marked"])
        assert len(set(seen["tops"])) == (1 if width == "wide" else 3)
        assert "__transformed_code_0" in seen["pane"]
