"""Lets a recorder hear what the compiler does. It imports no torch, so one can listen from before torch is loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from hotblocks.compiler.request import GraphRequest

# In order, with their details: the GraphCache; the graph as the back end gets it; then the Obtained, or the error.
Event = Literal["sought", "traced", "obtained", "failed"]
# Told the name and class of a block that Dynamo could not take, the error, and the seconds that the attempt took.
CAPTURE_LISTENERS: list[Callable[[str, type, Exception, float], None]] = []

LISTENERS: list[Callable[[Event, GraphRequest, Any], None]] = []


def announce(event: Event, request: GraphRequest, detail: Any) -> None:
    for listener in list(LISTENERS):
        listener(event, request, detail)
