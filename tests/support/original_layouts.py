"""The tiny pipelines' weights under the names that their makers' single files use."""

import re

import torch

_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


def _renamed(weights, prefix, rules):
    """Each rule in turn rewrites every name."""
    renamed = {}
    for name, weight in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[prefix + name] = weight.contiguous().clone()
    return renamed


def unet(model, prefix="model.diffusion_model."):
    """Also for a ControlNet."""
    stage = model.config.layers_per_block + 1

    def layer(found):
        side, first = ("input", 1) if found[1] == "down" else ("output", 0)
        return f"{side}_blocks.{stage * int(found[2]) + int(found[4]) + first}.{int(found[3] == 'attentions')}"

    def upsampler(found):
        place = 1 + hasattr(model.up_blocks[int(found[1])], "attentions")
        return f"output_blocks.{stage * (int(found[1]) + 1) - 1}.{place}"

    rules = [
        (rf"(resnets\.\d\.)({'|'.join(_RESNET)})", lambda found: found[1] + _RESNET[found[2]]),
        (r"^(down|up)_blocks\.(\d)\.(resnets|attentions)\.(\d)", layer),
        (
            r"^down_blocks\.(\d)\.downsamplers\.0\.conv",
            lambda found: f"input_blocks.{stage * (int(found[1]) + 1)}.0.op",
        ),
        (r"^up_blocks\.(\d)\.upsamplers\.0", upsampler),
        (r"^mid_block\.resnets\.(\d)", lambda found: f"middle_block.{2 * int(found[1])}"),
        (r"^mid_block\.attentions\.0", "middle_block.1"),
        (r"^time_embedding\.linear_(\d)", lambda found: f"time_embed.{2 * int(found[1]) - 2}"),
        (r"^add_embedding\.linear_(\d)", lambda found: f"label_emb.0.{2 * int(found[1]) - 2}"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
        (r"^controlnet_down_blocks\.(\d)", r"zero_convs.\1.0"),
        ("^controlnet_mid_block", "middle_block_out.0"),
        ("^controlnet_cond_embedding.conv_in", "input_hint_block.0"),
        ("^controlnet_cond_embedding.conv_out", "input_hint_block.14"),
        (r"^controlnet_cond_embedding.blocks\.(\d)", lambda found: f"input_hint_block.{2 * int(found[1]) + 2}"),
    ]
    return _renamed(model.state_dict(), prefix, rules)


def vae(model):
    last = len(model.config.up_block_types) - 1
    rules = [
        (r"down_blocks\.(\d)", r"down.\1"),
        (r"up_blocks\.(\d)", lambda found: f"up.{last - int(found[1])}"),
        (r"samplers\.0", "sample"),
        (r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        ("to_([qkv])", r"\1"),
    ]
    weights = _renamed(model.state_dict(), "first_stage_model.", rules)
    return {name: weight[..., None, None] if weight.ndim == 2 else weight for name, weight in weights.items()}


def clip(model, prefix):
    return _renamed(model.state_dict(), prefix, [("^(text_model.)?", "text_model.")])


def _join(weights, first, others, joined):
    for name in [name for name in weights if first in name]:
        if all(name.replace(first, part) in weights for part in others):
            parts = [weights.pop(name.replace(first, part)) for part in (first, *others)]
            weights[name.replace(first, joined)] = torch.cat(parts)


def open_clip(model, prefix):
    weights = model.state_dict()
    _join(weights, "q_proj.", ["k_proj.", "v_proj."], "in_proj_")
    weights["text_projection"] = weights.pop("text_projection.weight").T
    rules = [
        ("^text_model.(embeddings.)?", ""),
        ("encoder.layers", "transformer.resblocks"),
        ("final_layer_norm", "ln_final"),
        ("layer_norm", "ln_"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("self_attn", "attn"),
        ("position_embedding.weight", "positional_embedding"),
    ]
    return _renamed(weights, prefix, rules)


def sd(pipe):
    return unet(pipe.unet) | vae(pipe.vae) | clip(pipe.text_encoder, "cond_stage_model.transformer.")


def sdxl(pipe):
    first = clip(pipe.text_encoder, "conditioner.embedders.0.transformer.")
    return unet(pipe.unet) | vae(pipe.vae) | first | open_clip(pipe.text_encoder_2, "conditioner.embedders.1.model.")


def flux(pipe):
    weights = pipe.transformer.state_dict()
    _join(weights, "attn.to_q", ["attn.to_k", "attn.to_v", "proj_mlp"], "linear1")
    _join(weights, "attn.to_q", ["attn.to_k", "attn.to_v"], "img_attn.qkv")
    _join(weights, "attn.add_q_proj", ["attn.add_k_proj", "attn.add_v_proj"], "txt_attn.qkv")
    for name in ("norm_out.linear.weight", "norm_out.linear.bias"):
        weights[name] = torch.cat(weights[name].chunk(2)[::-1])
    rules = [
        ("^single_transformer_blocks", "single_blocks"),
        ("^transformer_blocks", "double_blocks"),
        (r"^(single.*)attn\.norm_", r"\1norm.norm_"),
        (r"attn\.norm_added_", "txt_attn.norm.norm_"),
        (r"attn\.norm_", "img_attn.norm.norm_"),
        ("norm_q.weight", "query_norm.scale"),
        ("norm_k.weight", "key_norm.scale"),
        (r"\.norm\.linear", ".modulation.lin"),
        ("norm1.linear", "img_mod.lin"),
        ("norm1_context.linear", "txt_mod.lin"),
        (r"ff\.net", "img_mlp"),
        ("ff_context.net", "txt_mlp"),
        (r"mlp\.0\.proj", "mlp.0"),
        ("attn.to_out.0", "img_attn.proj"),
        ("attn.to_add_out", "txt_attn.proj"),
        (r"\.proj_out", ".linear2"),
        ("^proj_out", "final_layer.linear"),
        ("^norm_out.linear", "final_layer.adaLN_modulation.1"),
        ("time_text_embed.timestep_embedder", "time_in"),
        ("time_text_embed.text_embedder", "vector_in"),
        ("time_text_embed.guidance_embedder", "guidance_in"),
        ("linear_1", "in_layer"),
        ("linear_2", "out_layer"),
        ("context_embedder", "txt_in"),
        ("x_embedder", "img_in"),
    ]
    return _renamed(weights, "", rules)
