"""A sample of vision, speech, multimodal and diffusion models."""

import torch

from tests.architectures.shrinking import VOCABULARY, WIDTH
from tests.architectures.subjects import LENGTH, SEQUENCES, Diffuser, Transformer, text, tokens

_SIDE = 32
_PATCHES = {"image_size": _SIDE, "patch_size": 16}  # Four of them.
_IMAGE_TOKEN = VOCABULARY - 10


def _random(*shape):
    return torch.randn(SEQUENCES, *shape)


def _images():
    return {"pixel_values": _random(3, _SIDE, _SIDE), "labels": torch.randint(2, (SEQUENCES,))}


def _waves():
    return {"input_values": _random(400), "labels": tokens(4)}


def _spectrograms():
    return {"input_features": _random(8, 32), "labels": tokens()}


def _captioned_images():
    return text() | {"pixel_values": _random(3, _SIDE, _SIDE)}


def _pairs_to_match():
    inputs = _captioned_images()
    del inputs["labels"]
    return inputs | {"return_loss": True}


def _images_in_text():
    inputs = _captioned_images()
    inputs["input_ids"][:, 1:5] = _IMAGE_TOKEN
    return inputs


def _timesteps():
    return 900 + 99 * torch.rand(SEQUENCES)  # bf16 has only every fourth integer here.


def _unet_inputs():
    prompt = _random(LENGTH, WIDTH)
    return {"sample": _random(4, 8, 8), "timestep": _timesteps(), "encoder_hidden_states": prompt}


def _dit_inputs():
    classes = torch.randint(10, (SEQUENCES,))
    return {"hidden_states": _random(4, 8, 8), "timestep": _timesteps(), "class_labels": classes}


def _prompted(*shape):
    prompt = _random(LENGTH, WIDTH)
    latents = _random(*shape)
    return {"hidden_states": latents, "timestep": _timesteps(), "encoder_hidden_states": prompt}


def _small_images():
    return {"sample": _random(3, 8, 8)}


def _wan_inputs():
    return _prompted(4, 2, 4, 4)


def _sd3_inputs():
    return _prompted(4, 8, 8) | {"pooled_projections": _random(WIDTH)}


def _flux_inputs():
    return _prompted(16, 4) | {
        "pooled_projections": _random(WIDTH),
        "timestep": _timesteps() / 1000,
        "img_ids": torch.randint(8, (16, 3)),
        "txt_ids": torch.randint(8, (LENGTH, 3)),
    }


def _classifier(family, **changes):
    return Transformer(f"{family}ForImageClassification", _images, changes)


def _transcriber(family):
    convolutions = {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    changes = convolutions | positions | {"num_feat_extract_layers": 2, "vocab_size": VOCABULARY}
    return Transformer(f"{family}ForCTC", _waves, changes)


def _describer(family, inputs, **changes):
    changes["vision_config"] = _PATCHES
    return Transformer(f"{family}ForConditionalGeneration", inputs, changes)


_STAGES = {"hidden_sizes": [32, 64], "depths": [2, 2], "out_features": None, "out_indices": None}
_BLOCKS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
_PROMPT = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
_LEVELS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}

OTHER_MODELS = {
    # Vision
    "vit": _classifier("ViT", **_PATCHES),
    "dinov2": _classifier("Dinov2", **_PATCHES, out_features=None, out_indices=None),
    "swin": _classifier("Swin", **_STAGES, image_size=_SIDE, num_heads=[2, 2], window_size=2),
    "convnext": _classifier("ConvNext", **_STAGES, num_stages=2),
    "resnet": _classifier("ResNet", **_STAGES, layer_type="basic"),
    # Speech
    "wav2vec2": _transcriber("Wav2Vec2"),
    "hubert": _transcriber("Hubert"),
    "wavlm": _transcriber("WavLM"),
    "whisper-with-encoder": Transformer(
        "WhisperForConditionalGeneration",
        _spectrograms,
        {"num_mel_bins": 8, "max_source_positions": 16},
    ),
    # Multimodal
    "clip": Transformer("CLIPModel", _pairs_to_match, {"vision_config": _PATCHES}),
    "siglip": Transformer("SiglipModel", _pairs_to_match, {"vision_config": _PATCHES}),
    "blip": _describer("Blip", _captioned_images, text_config={"encoder_hidden_size": WIDTH}),
    "llava": _describer("Llava", _images_in_text, image_token_index=_IMAGE_TOKEN),
    "gemma3-with-images": _describer(
        "Gemma3", _images_in_text, image_token_index=_IMAGE_TOKEN, mm_tokens_per_image=4
    ),
    # Diffusion
    "unet": Diffuser(
        "UNet2DConditionModel",
        _unet_inputs,
        _LEVELS
        | {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": WIDTH,
            "attention_head_dim": 2,
        },
    ),
    "vae": Diffuser(
        "AutoencoderKL",
        _small_images,
        _LEVELS
        | {
            "down_block_types": ("DownEncoderBlock2D",) * 2,
            "up_block_types": ("UpDecoderBlock2D",) * 2,
        },
    ),
    "dit": Diffuser(
        "DiTTransformer2DModel",
        _dit_inputs,
        _BLOCKS | {"sample_size": 8, "num_embeds_ada_norm": 10},
    ),
    "sd3": Diffuser(
        "SD3Transformer2DModel",
        _sd3_inputs,
        _BLOCKS
        | _PROMPT
        | {"sample_size": 8, "caption_projection_dim": WIDTH, "pos_embed_max_size": 8},
    ),
    "flux": Diffuser(
        "FluxTransformer2DModel",
        _flux_inputs,
        _BLOCKS | _PROMPT | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
    ),
    "wan": Diffuser(
        "WanTransformer3DModel",
        _wan_inputs,
        _BLOCKS | {"text_dim": WIDTH, "freq_dim": WIDTH, "ffn_dim": 48, "rope_max_seq_len": 8},
    ),
}
