"""Arithmetic on sizes: which weights stay on the device, which stream, and when each one moves."""

from hotblocks.plan.activations import Picture
from hotblocks.plan.planner import make_plan, smallest_budget
from hotblocks.plan.plans import Manual, Phase, Plan, Sizes, UnitKey

__all__ = ["Manual", "Phase", "Picture", "Plan", "Sizes", "UnitKey", "make_plan", "smallest_budget"]
