"""--prompts: reading the file of prompts, and naming each prompt's pictures so that a rerun can tell what is done."""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotblocks.errors import HotblocksError

LONGEST_PROMPT = 20_000
MOST_PROMPTS = 100_000
MOST_CHARACTERS = 50_000_000
ID_KEY = "prompt_id"
_PNG_END = b"IEND\xaeB`\x82"
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Prompt:
    line: int
    text: str
    repeats: int  # how many earlier lines have the same text


def read_prompts(path: str) -> list[Prompt]:
    not_text = HotblocksError(f"{path} is not UTF-8 text. Save it as plain text in UTF-8, one prompt on each line.")
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            content = file.read(MOST_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise not_text from None
    except OSError as error:
        raise HotblocksError(f"Cannot read --prompts {path}: {error.strerror}. Give the path of a text file.") from None
    if "\0" in content:
        raise not_text
    if len(content) > MOST_CHARACTERS:
        raise HotblocksError(f"{path} has more than {MOST_CHARACTERS:,} characters. Split it into several files.")
    prompts: list[Prompt] = []
    seen: Counter[str] = Counter()
    # Joining files leaves a byte-order mark at the start of a line, and pasting from a page leaves no-break spaces.
    for number, line in enumerate(content.replace("\ufeff", "").replace("\xa0", " ").split("\n"), start=1):
        if not (text := line.strip()):
            continue
        if len(text) > LONGEST_PROMPT:
            raise HotblocksError(f"Line {number} of {path} has more than {LONGEST_PROMPT:,} characters. Shorten it.")
        if len(prompts) == MOST_PROMPTS:
            raise HotblocksError(f"{path} has more than {MOST_PROMPTS:,} prompts. Split it into several files.")
        prompts.append(Prompt(number, text, seen[text]))
        seen[text] += 1
    if not prompts:
        raise HotblocksError(f"{path} has no prompts. Write one on each line.")
    return prompts


@dataclass(frozen=True)
class PromptFiles:
    """The files of one prompt, named for all that decides its pictures."""

    id: str
    paths: list[Path]  # one for each of a batch

    @classmethod
    def named(cls, prompt: Prompt, request_id: str, folder: Path, batch: int, suffix: str) -> PromptFiles:
        identity = digest([request_id, prompt.text, prompt.repeats])
        # ASCII, which every locale and file system spells alike.
        letters = unicodedata.normalize("NFKD", prompt.text).encode("ascii", "ignore").decode()
        label = re.sub(r"\W+", "-", letters.lower())[:_LONGEST_LABEL].strip("-") or "prompt"
        endings = [""] if batch == 1 else [f"-{index}" for index in range(batch)]
        return cls(identity, [folder / f"{label}-{identity}{ending}{suffix}" for ending in endings])

    def missing(self) -> list[Path]:
        """The files to write, with any that a power cut left empty or short. A file with other content is refused."""
        return [path for path in self.paths if not self._is_done(path)]

    def _is_done(self, path: Path) -> bool:
        mark = json.dumps({ID_KEY: self.id})[1:-1].encode()
        try:
            if not path.exists() or path.stat().st_size == 0:
                return False
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                # The settings come before a PNG's pixels, and after an MP4's.
                if path.suffix == ".png" and content.find(mark) >= 0:
                    return content.rfind(_PNG_END) >= 0
                if content.rfind(mark) >= 0:
                    return True
        except OSError as error:
            raise HotblocksError(f"Cannot read {path}: {error.strerror}. Choose another --output.") from None
        raise HotblocksError(f"{path} is not the file that its prompt made. Move it away, or pass --overwrite.")


def digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_spell).encode()).hexdigest()[:16]


def _spell(value: Any) -> Any:
    from PIL import Image

    if isinstance(value, Image.Image):
        return value.mode, value.size, hashlib.sha256(value.tobytes()).hexdigest()
    return repr(value)
