"""Prints what one steady step asks of the GPU's driver, for hotblocks and its peers. Run it by `make counts`."""

import argparse
import gc
from collections import Counter

import torch
from stand_in_gpu import counted, launches

from hotblocks.bench.case import Case
from hotblocks.bench.peers import PEERS
from hotblocks.bench.workloads import WORKLOADS

_ON_A_GPU = {"device": "cuda", "dtype": "bfloat16", "height": 256, "width": 256}
# Whole-model compile time grows with depth, so the models are shortened.
CASES = {
    "sd_unet": Case("sd_unet", layers=1, model_width=64, **_ON_A_GPU),
    "vae_decoder": Case("vae_decoder", layers=1, **_ON_A_GPU),
    "flux": Case("flux", layers=2, **_ON_A_GPU),
    "qwen_image": Case("qwen_image", layers=2, **_ON_A_GPU),
}
ROWS = ("eager", "compile", "repeated-blocks", "hotblocks")


def hollow_model(case):
    """Its weights are on the device, and were never written."""
    return WORKLOADS[case.model].skeleton(case).to(getattr(torch, case.dtype)).to_empty(device=case.device)


def steady_step(function, case):
    step = WORKLOADS[case.model].step(case)
    for _ in range(3):
        step.run(function)
    with counted() as found:
        step.run(function)
    return found


def columns(found):
    def everywhere(*kinds):
        return sum(found[kind] + found[f"replayed_{kind}"] for kind in kinds)

    return {
        "Launches": launches(found),
        "Replays": found["replays"],
        "Triton kernels": everywhere("triton_kernels"),
        "torch's kernels": everywhere("torch_kernels"),
        "cuBLAS, cuDNN": everywhere("matrix_products", "cudnn_kernels"),
        "Device copies": found["device_copies"],
        "Copies in graphs": found["replayed_device_copies"],
        "Pageable copies": found["pageable_copies"],
        "Waits": found["waits"],
        "cudaMalloc": found["mallocs"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=CASES, help="workloads, or such as flux/hotblocks for one row")
    header = ["Workload", "Peer", *columns(Counter())]
    print("|", " | ".join(header), "|\n|---|---|" + "--:|" * (len(header) - 2))
    for workload, _, only in (part.partition("/") for part in parser.parse_args().parts):
        for name in [only] if only else ROWS:
            case = CASES[workload]
            if not PEERS[name].why_not(model := hollow_model(case)):
                found = steady_step(PEERS[name].apply(model, case), case)
                print("|", " | ".join(map(str, [workload, name, *columns(found).values()])), "|", flush=True)
            del model
            torch.compiler.reset()
            gc.collect()


if __name__ == "__main__":
    main()
