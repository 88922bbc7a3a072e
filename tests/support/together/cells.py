"""Which combinations are run."""

import itertools
from collections import namedtuple

VALUES = {
    "family": ("sd", "flux", "qwen_image", "wan"),
    "memory": ("resident", "streamed"),
    "cuda_graphs": ("off", "on"),
    "step_cache": ("off", "on"),
    "quantize": ("none", "int8", "fp8", "int4"),
    "lora": ("off", "on"),
    "parallel": ("none", "context", "data"),
    "start": ("cold", "warm"),
}

# The pairs that cannot work, and what the error has to say.
REFUSED = {
    (("family", "sd"), ("parallel", "context")): "no context-parallel plan for UNet2DConditionModel",
    (("cuda_graphs", "on"), ("parallel", "context")): "which a CUDA graph cannot replay",
}


class Cell(namedtuple("Cell", VALUES)):
    def __str__(self):
        shown = (name if value == "on" else value for name, value in self._asdict().items())
        return "-".join(word for word in shown if word not in ("off", "none"))

    def pairs(self):
        return set(itertools.combinations(self._asdict().items(), 2))

    def reason_to_refuse(self):
        return next((reason for pair, reason in REFUSED.items() if pair in self.pairs()), None)


# Four families by four formats need sixteen rows, and those cover every other pair too. Then come the refusals.
_ROWS = """
sd          resident  on   on   none  on   none     warm
sd          streamed  on   on   int8  on   none     cold
sd          resident  on   on   fp8   off  data     cold
sd          resident  off  off  int4  off  none     cold
flux        streamed  on   off  none  on   none     cold
flux        resident  on   off  int8  off  data     warm
flux        resident  on   on   fp8   on   none     cold
flux        streamed  off  on   int4  on   context  warm
qwen_image  resident  off  off  none  on   context  warm
qwen_image  streamed  on   on   int8  on   data     warm
qwen_image  streamed  off  off  fp8   off  context  warm
qwen_image  streamed  on   on   int4  on   none     cold
wan         resident  off  off  none  off  data     cold
wan         streamed  off  on   int8  on   context  cold
wan         streamed  on   on   fp8   on   none     warm
wan         resident  off  off  int4  off  data     cold
sd          resident  off  off  none  off  context  cold
flux        resident  on   off  none  off  context  cold
"""
CELLS = [Cell(*row.split()) for row in _ROWS.strip().splitlines()]
ALONE = [cell for cell in CELLS if cell.parallel == "none"]
ON_RANKS = [cell for cell in CELLS if cell.parallel != "none"]
BY_NAME = {str(cell): cell for cell in CELLS}


def all_pairs():
    return {
        ((first, one), (second, other))
        for first, second in itertools.combinations(VALUES, 2)
        for one, other in itertools.product(VALUES[first], VALUES[second])
    }
