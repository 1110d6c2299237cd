"""Stock models through which the ranks take different paths, with the default units."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import tsharded
from tests.models import Block, generator
from tests.parity import Pair
from tests.pool import DEVICE
from tsharded.params.partition import partition

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "num_hidden_layers": 3, "num_key_value_heads": 2}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = SIZES | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
MEDIA_TOKEN = 39


def tiny_blocks_are_units():
    return mock.patch.multiple("tsharded.params.auto_units", MIN_ELEMENTS=1, VOCABULARY_ELEMENTS=1)


def units_of(model):
    with tiny_blocks_are_units():
        plan = partition(model, "auto")
    return [plan.paths[unit] for unit in plan.units if unit is not model]


def pair_of(model, **options):
    with tiny_blocks_are_units():
        return Pair(model, units="auto", **options)


def noise(batch, *shape):
    return torch.randn(shape, generator=generator(*batch)).to(DEVICE)


def text(batch):
    return torch.randint(3, 30, (1, 10), generator=generator(*batch)).to(DEVICE)


# Pictures and sound


def llava():
    vision, language = hf.CLIPVisionConfig(**VISION), hf.LlamaConfig(**TEXT)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=language, image_token_index=MEDIA_TOKEN
    )
    return hf.LlavaForConditionalGeneration(config)


def llava_media(batch, ids):
    ids[:, 1:5] = MEDIA_TOKEN
    return {"pixel_values": noise(batch, 1, 3, 8, 8)}


def mllama():
    vision = {"hidden_size": 16, "intermediate_size": 24, "attention_heads": 2, "image_size": 8}
    vision |= {"patch_size": 4, "num_hidden_layers": 2, "num_global_layers": 1}
    vision |= {"intermediate_layers_indices": [0], "vision_output_dim": 32}
    config = hf.MllamaConfig(
        vision_config=vision,
        text_config=TEXT | {"cross_attention_layers": [1]},
        image_token_index=MEDIA_TOKEN,
    )
    model = hf.MllamaForConditionalGeneration(config)
    for name, param in model.named_parameters():
        if name.endswith("_gate"):  # At zero, no gradient would reach the vision tower.
            nn.init.constant_(param, 0.5)
    return model


def mllama_media(batch, ids):
    ones = torch.ones(1, 1, 4, dtype=torch.long, device=DEVICE)
    return {
        "pixel_values": noise(batch, 1, 1, 4, 3, 8, 8),
        "aspect_ratio_ids": 6 * ones[..., 0],
        "aspect_ratio_mask": ones,
        "cross_attention_mask": ones[:, None].expand(1, ids.shape[1], 1, 4),
    }


def qwen2_audio():
    audio = {"model_type": "qwen2_audio_encoder", "d_model": 16, "encoder_ffn_dim": 24}
    audio |= {"encoder_layers": 2, "encoder_attention_heads": 2, "num_mel_bins": 4}
    config = hf.Qwen2AudioConfig(
        audio_config=audio | {"max_source_positions": 8},
        text_config=hf.Qwen2Config(**TEXT),
        audio_token_index=MEDIA_TOKEN,
    )
    return hf.Qwen2AudioForConditionalGeneration(config)


def qwen2_audio_media(batch, ids):
    ids[:, 1:5] = MEDIA_TOKEN
    mask = torch.ones(1, 16, dtype=torch.long, device=DEVICE)
    return {"input_features": noise(batch, 1, 4, 16), "feature_attention_mask": mask}


def step_with(media, embedded=False):
    """Each rank has media in turn, and in the third step none has."""

    def step(model, batch):
        ids = text(batch)
        inputs = media(batch, ids) if batch.rank == batch.step else {}
        if embedded:
            inputs["inputs_embeds"] = model.get_input_embeddings()(ids)
        else:
            inputs["input_ids"] = ids
        model(labels=ids, **inputs).loss.backward()

    return step


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("build", "media", "options"),
    [
        pytest.param(llava, llava_media, {}, marks=pytest.mark.cuda),
        (mllama, mllama_media, {"recompute": True}),
        pytest.param(llava, llava_media, {"recompute": True}, marks=pytest.mark.slow),
        pytest.param(mllama, mllama_media, {"reshard": False}, marks=pytest.mark.slow),
        pytest.param(qwen2_audio, qwen2_audio_media, {}, marks=pytest.mark.slow),
    ],
)
def test_one_rank_has_media_and_the_other_only_text(build, media, options):
    pair_of(build().train(), **options).train(step_with(media))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_skipped_tower_under_transformers_own_checkpointing(reentrant):
    model = llava().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pair_of(model).train(step_with(llava_media))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_only_the_rank_with_an_image_embeds_the_image_token():
    pair_of(llava().train()).train(step_with(llava_media, embedded=True))


@pytest.mark.ranks(2)
def test_one_rank_generates_from_an_image_and_for_longer():
    pair, rank = pair_of(llava().eval()), dist.get_rank()
    ids = text((0, rank))
    inputs = llava_media((0, rank), ids) if rank else {}
    inputs |= {"input_ids": ids, "max_new_tokens": 2 + 2 * rank}
    assert torch.equal(pair.model.generate(**inputs), pair.reference.generate(**inputs))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_checkpoint_loads_whether_or_not_the_tower_had_units(tmp_path):
    first = llava()
    blocks = [*first.model.vision_tower.encoder.layers, *first.model.language_model.layers]
    pairs = Pair(first, tsharded.AdamW, units=blocks), pair_of(llava(), optimizer=tsharded.AdamW)

    def step(pair):
        ids = text((0, dist.get_rank()))
        pair.model(ids, labels=ids, **llava_media((0, 0), ids)).loss.backward()
        pair.optimizers[0].step()
        pair.optimizers[0].zero_grad()
        return tsharded.full_state_dict(pair.model)

    step(pairs[0])
    tsharded.save(tmp_path, pairs[0].model, pairs[0].optimizers[0])
    tsharded.load(tmp_path, pairs[1].model, pairs[1].optimizers[0])
    torch.testing.assert_close(step(pairs[1]), step(pairs[0]))


# LayerDrop


def wav2vec2(layerdrop=0.5):
    front = {"conv_dim": [8, 8], "conv_kernel": [4, 2], "conv_stride": [2, 2]}
    front |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(
        **SIZES, **front, num_hidden_layers=4, layerdrop=layerdrop, mask_time_prob=0.0
    )
    return hf.Wav2Vec2Model(config)


def wav2vec2_loss(model, batch):
    return model(noise(batch, 1, 64)).last_hidden_state[..., 0].square().mean()


def bart(layerdrop=0.5):
    sizes = {"d_model": 16, "vocab_size": 40, "encoder_layers": 2, "decoder_layers": 3}
    sizes |= {f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")}
    sizes |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
    return hf.BartForConditionalGeneration(hf.BartConfig(**sizes, decoder_layerdrop=layerdrop))


def bart_loss(model, batch):
    return model(text(batch), labels=text(batch)).loss


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("build", "loss_of", "options"),
    [
        (wav2vec2, wav2vec2_loss, {}),
        pytest.param(wav2vec2, wav2vec2_loss, {"recompute": True}, marks=pytest.mark.slow),
        pytest.param(bart, bart_loss, {}, marks=pytest.mark.slow),
    ],
)
def test_each_rank_drops_the_layers_that_it_drops_unsharded(build, loss_of, options):
    def step(model, batch):
        torch.manual_seed(10 * batch.step + batch.rank)
        loss_of(model, batch).backward()

    pair_of(build().train(), **options).train(step)


# Which modules


def test_what_always_runs_keeps_its_units():
    with torch.device("meta"):
        clip = hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION))
        models = clip, wav2vec2(layerdrop=0.0), wav2vec2(), bart(1e-4), llava(), mllama()
    clip, steady, dropping, seq2seq, vision, cross = map(units_of, models)
    assert {"text_model.encoder.layers.0", "vision_model.encoder.layers.0"} <= set(clip)
    assert steady == [*dropping, *(f"encoder.layers.{index}" for index in range(4))]
    assert dropping == [f"feature_extractor.conv_layers.{index}" for index in range(2)]
    assert seq2seq == ["model.encoder.layers.0", "model.encoder.layers.1"]
    layers = [f"model.language_model.layers.{index}" for index in range(3)]
    assert vision == [*layers, "lm_head"]
    assert cross == layers[::2]


def test_skipped_blocks_are_still_recomputed():
    with torch.device("meta"):
        model = llava()
    assert set(model.model.vision_tower.encoder.layers) < set(partition(model, "auto").blocks)


def test_a_tower_that_is_too_large_for_the_root_keeps_its_units():
    with torch.device("meta"), mock.patch("tsharded.params.skipped.MAX_ELEMENTS", 1000):
        assert "model.vision_tower.encoder.layers.0" in units_of(llava())


@pytest.mark.slow
def test_a_plan_says_that_its_text_does_not_reach_the_tower():
    with torch.device("meta"):
        model = llava()
    (note,) = tsharded.plan(model, world_size=2, seq_len=8).notes
    assert "does not reach 'model.vision_tower.encoder.layers.0' and others" in note


class Tower(nn.Module):
    def __init__(self, stochastic_depth=0.0):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.stochastic_depth = stochastic_depth

    def forward(self, images):
        for block in self.blocks:
            if not self.training or random.random() >= self.stochastic_depth:
                images = block(images)
        return images


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes = Tower()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, images=None):
        x = x if images is None else x + self.eyes(images)
        return self.blocks[1](self.blocks[0](x))


def test_models_that_are_not_from_transformers():
    assert units_of(Tower()) == units_of(Captioner()) == ["blocks.0", "blocks.1"]
    assert units_of(Tower(stochastic_depth=0.1)) == []
