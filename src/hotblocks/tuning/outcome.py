"""What a tuning found: as text, and as files."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hotblocks.errors import HotblocksError
from hotblocks.files import atomic_path, check_writable
from hotblocks.tuning import settings_file
from hotblocks.tuning.confirming import Confirmation
from hotblocks.tuning.quality import spell
from hotblocks.tuning.settings_file import SettingsFile
from hotblocks.tuning.trials import SeededPrompt, Trial

FILES = {"settings": settings_file.NAME, "trials": "trials.json", "plot": "plot.png", "sheet": "contact-sheet.png"}


def checked_folder(output: str, *, overwrite: bool) -> Path:
    folder = Path(os.path.expanduser(output))
    if not output.strip() or (folder.suffix.lower() in (".json", ".png") and not os.path.isdir(folder)):
        raise HotblocksError(f"tune writes {len(FILES)} files. Give --output a folder.")
    for name in FILES.values():
        check_writable(folder / name, overwrite=overwrite)
    return folder


@dataclass(frozen=True)
class Outcome:
    bar: float
    settings: SettingsFile
    cases: list[SeededPrompt]  # of the search
    trials: list[Trial]
    verdict: Confirmation

    def to_dict(self) -> dict[str, Any]:
        chosen = self.verdict.chosen
        return {
            **self.settings.to_dict(),
            "min_psnr": self.bar,
            "chosen": chosen and chosen.to_dict(),
            "searched_on": [asdict(case) for case in self.cases],
            "trials": [trial.to_dict() for trial in self.trials],
            "confirmations": [check.to_dict() for check in self.verdict.confirmations],
        }

    def write(self, folder: Path, *, overwrite: bool) -> list[Path]:
        """Write the files. None appears until all are ready, so that an old plot is not left beside new settings."""
        from hotblocks.tuning.contact_sheet import draw_contact_sheet
        from hotblocks.tuning.plot import draw_plot

        everything, about = self.to_dict(), self.settings.tuned_for
        summary = {**self.settings.to_dict(), "min_psnr": self.bar, "measured": everything["chosen"]}
        steps = f"{about['steps']} steps, " * bool(about["steps"])
        title = (
            f"{about['model'][-60:]}: {steps}{about['width']}x{about['height']}, {about['device']}, {about['dtype']}"
        )
        with ExitStack() as files:
            scratch = {
                kind: files.enter_context(atomic_path(folder / name, overwrite=overwrite))
                for kind, name in FILES.items()
            }
            for kind, content in (("settings", summary), ("trials", everything)):
                scratch[kind].write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
            draw_plot(scratch["plot"], title, self.bar, self.trials, self.verdict)
            draw_contact_sheet(scratch["sheet"], title, self.trials, self.verdict)
        return [folder / name for name in FILES.values()]

    def __str__(self) -> str:
        by_series = sorted(self.trials, key=lambda trial: (trial.series, -trial.psnr))
        rows = [("Series", "Speed-up", "PSNR", "Worst", "Computed", "Setting")]
        rows += [_cells(trial.series, trial) for trial in by_series]
        rows += [_cells("fresh seeds", check) for check in self.verdict.confirmations]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), "", self._conclusion()])

    def _conclusion(self) -> str:
        if chosen := self.verdict.chosen:
            count = len(chosen.errors)
            return f"Chose {chosen.setting}\nOn {count} fresh picture{'s' * (count > 1)}: {chosen.summary()}."
        where = " on fresh seeds" * bool(self.verdict.confirmations)
        return (
            f"Nothing was clearly faster and kept {self.bar:g} dB{where}, so the settings are exact. "
            "More --trials may find one, and the contact sheet shows what a lower --min-psnr would allow."
        )


def _cells(name: str, trial: Trial) -> tuple[str, str, str, str, str, str]:
    if trial.failure:
        return name, "-", "failed", "-", "-", str(trial.setting)
    quality = spell(trial.psnr), spell(trial.worst_psnr)
    return name, f"{trial.speedup:.2f}x", *quality, f"{trial.computed:.0%}", str(trial.setting)
