"""A tiny instance of each denoiser class in diffusers, checked against eager. See docs/models.md."""

from every_model import controlnets, image_transformers, other_transformers, unets, video_transformers

RECIPES = {
    recipe.name: recipe
    for family in (image_transformers, video_transformers, other_transformers, unets, controlnets)
    for recipe in family.RECIPES
}
