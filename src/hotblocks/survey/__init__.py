"""What a model is made of: the regions that are compiled, and the pieces in which its weights move."""

from hotblocks.survey.components import components_of, denoisers, entrances, main_weight, on_device
from hotblocks.survey.pieces import Piece, find_pieces, needs_cutting, streamed_regions
from hotblocks.survey.regions import Region, count_weights, find_regions, is_autoencoder, is_convolutional, why_eager
from hotblocks.survey.wrappers import is_distributed, is_sharded, unwrap

__all__ = [
    "Piece",
    "Region",
    "components_of",
    "count_weights",
    "denoisers",
    "entrances",
    "find_pieces",
    "find_regions",
    "is_autoencoder",
    "is_convolutional",
    "is_distributed",
    "is_sharded",
    "main_weight",
    "needs_cutting",
    "on_device",
    "streamed_regions",
    "unwrap",
    "why_eager",
]
