"""The README's command, on the trained DDPM model, with real code generation."""

import json
import os
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from tiny_pipelines import DDPM, DDPM_REVISION


@pytest.mark.codegen
def test_the_trained_model_gives_eagers_pictures_cold_and_warm(store, tmp_path, stock_python):
    def generate(output):
        flags = (
            f"--revision {DDPM_REVISION} --scheduler ddim --steps 25 --batch 2 --seed 0 --device cpu --strict --json"
        )
        command = [sys.executable, "-m", "hotblocks", "generate", DDPM, *flags.split(), "--output", output]
        # Threaded kernels are other code. Their threads must not spin while other tests want the cores.
        environment = {**os.environ, "OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        outcome = json.loads(run.stdout)
        return np.stack([Image.open(tmp_path / file) for file in outcome["files"]]), outcome["report"]

    cold, cold_report = generate("cold/")
    warm, warm_report = generate("warm/")
    assert (cold_report["compiles"], cold_report["cache_hits"], cold_report["eager"]) == (1, 0, [])
    assert (warm_report["compiles"], warm_report["cache_hits"], warm_report["eager"]) == (0, 1, [])
    assert np.array_equal(cold, warm)

    eager = diffusers.DDIMPipeline.from_pretrained(DDPM, revision=DDPM_REVISION)
    expected = eager(batch_size=2, num_inference_steps=25, generator=torch.Generator().manual_seed(0)).images
    # A value on the edge between two levels may round either way.
    differences = np.abs(cold.astype(int) - np.stack(expected))
    assert differences.max() <= 1
    assert differences.mean() < 0.01
    assert cold.std() > 20
