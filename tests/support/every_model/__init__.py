"""A tiny instance of each denoiser class in diffusers, checked against eager. See docs/models.md."""

from every_model import (
    cached_transformers,
    conditioned_video,
    controlnets,
    image_transformers,
    other_transformers,
    packed_transformers,
    unets,
    video_transformers,
)

_TRANSFORMERS = (image_transformers, video_transformers, conditioned_video, packed_transformers, cached_transformers)

RECIPES = {
    recipe.name: recipe
    for family in (*_TRANSFORMERS, other_transformers, unets, controlnets)
    for recipe in family.RECIPES
}
