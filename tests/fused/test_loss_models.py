"""`fuse_loss=True`: the loss is always the model's own, and without logits where it can be."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import nn

import tsharded
from tests.architectures.language_models import LANGUAGE_MODELS
from tests.architectures.shrinking import VOCABULARY
from tests.architectures.subjects import LENGTH, SEQUENCES, text
from tests.fused.losses import CHUNK, watching_logits
from tests.hf.support import with_lora
from tests.models import Stack
from tests.parity import Pair, assert_close
from tests.pool import DEVICE

pytestmark = pytest.mark.ranks(2)


def build(name="Llama", **changes):
    torch.manual_seed(0)
    model = LANGUAGE_MODELS[name].build().eval()
    model.config.update(changes)
    # Logits must be large enough for a cap or a scale to matter.
    nn.init.normal_(model.get_output_embeddings().weight, std=0.3)
    return model.to(DEVICE)


def inputs_of(rank):
    torch.manual_seed(rank)
    return {name: value.to(DEVICE) for name, value in text().items()}


def pair_of(model, **options):
    return Pair(model, **{"units": "auto", "fuse_loss": True} | options)


def compare(pair, fused, call=lambda model, inputs: model(**inputs)):
    """Check the loss and every gradient, and that the logits are None or else right."""
    seen = []

    def step(model, batch):
        with watching_logits(VOCABULARY) as shapes:
            output = call(model, inputs_of(batch.rank))
            output[0].backward()
        seen.append(shapes.tokens)
        return output

    ours, theirs = pair.backward_on_own_batch(step)
    assert (type(ours), len(ours)) == (type(theirs), len(theirs))
    torch.testing.assert_close(ours[0], theirs[0])
    pair.check_gradients()
    logits, expected = (out[1] if type(out) is tuple else out.logits for out in (ours, theirs))
    if fused:
        assert logits is None
        assert seen[0] == CHUNK
    else:
        assert type(logits) is torch.Tensor
        assert_close(logits, expected)
    for model in pair.models:
        model.zero_grad()


@pytest.mark.parametrize(
    ("name", "changes", "fused"),
    [
        ("Llama", {}, True),
        ("Gemma2", {"final_logit_softcapping": 2.0}, True),
        pytest.param("Granite", {"logits_scaling": 3.0}, True, marks=pytest.mark.slow),
        ("Mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, True),
        pytest.param("Cohere", {}, True, marks=pytest.mark.slow),
        pytest.param("GPT2", {}, True, marks=pytest.mark.slow),
        pytest.param("Phi", {}, True, marks=pytest.mark.slow),  # Its head has a bias.
        pytest.param("OPT", {}, True, marks=pytest.mark.slow),
        pytest.param("Mamba", {}, True, marks=pytest.mark.slow),
        pytest.param("Bart", {}, True, marks=pytest.mark.slow),  # It does not shift its labels.
        pytest.param("RecurrentGemma", {"logits_soft_cap": 2.0}, True, marks=pytest.mark.slow),
        pytest.param("Bert", {}, False, marks=pytest.mark.slow),
        pytest.param("ProphetNet", {}, False, marks=pytest.mark.slow),  # Several tokens at once.
    ],
)
def test_each_family_has_its_own_loss(name, changes, fused):
    compare(pair_of(build(name, **changes)), fused)


def shifted(inputs):
    return {"shift_labels": inputs["labels"].flip(1).contiguous()}


def last_five(inputs):
    return {"logits_to_keep": 5, "labels": inputs["labels"][:, -5:]}


def test_the_arguments_of_the_loss_are_followed():
    pair = pair_of(build())
    for more in (
        lambda _: {"num_items_in_batch": torch.tensor(50)},
        lambda inputs: {"ignore_index": 7, "labels": inputs["labels"].clamp(min=7)},
        lambda _: {"return_dict": False},
        shifted,
        last_five,
    ):
        compare(pair, True, lambda model, inputs, more=more: model(**inputs | more(inputs)))

    def by_position(model, inputs):
        return model.forward(inputs["input_ids"], None, None, None, None, inputs["labels"])

    compare(pair, True, by_position)


def test_without_labels_and_in_a_copy():
    pair = pair_of(build())
    inputs = inputs_of(dist.get_rank())
    tokens = inputs["input_ids"]
    assert_close(*(model(tokens).logits for model in pair.models))
    ours, theirs = (model.generate(tokens, max_new_tokens=2) for model in pair.models)
    assert torch.equal(ours, theirs)
    with torch.inference_mode():
        assert pair.model(**inputs).logits is None
    other = copy.deepcopy(pair.model)
    with torch.no_grad():
        pair.model.lm_head.weight.zero_()
    output = other(**inputs)
    assert output.logits is None
    assert_close(output.loss, pair.reference(**inputs).loss)


@pytest.mark.parametrize(("targets", "fused"), [(["v_proj"], True), (["lm_head"], False)])
def test_adapters(targets, fused):
    compare(pair_of(with_lora(build(), target_modules=targets)), fused)


def smoothed(logits, labels, **_):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)


def patch_forward(head):
    forward = head.forward
    head.forward = lambda hidden: forward(hidden).sin()


@pytest.mark.parametrize("change", ["hook", "hook above", "patch", "loss_function"])
def test_what_the_user_adds_after_sharding_gets_real_logits(change):
    pair = pair_of(build())
    kept = []
    for model in pair.models:
        if change == "hook":
            model.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())
        elif change == "hook above":
            model.register_forward_hook(lambda _, __, output: kept.append(output.logits))
        elif change == "patch":
            patch_forward(model.lm_head)
        else:
            model.loss_function = smoothed
    compare(pair, False)
    if kept:
        assert_close(*kept)


class Custom(hf.LlamaForCausalLM):
    def forward(self, loss_of, input_ids, labels, attention_mask):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return loss_of(logits, labels), logits


def custom_pair(**options):
    model = build()
    model.__class__ = Custom
    return pair_of(model, **options)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def written_in_place(logits, labels):
    doubled = logits * 2
    logits.view(-1).add_(torch.linspace(0, 9, logits.numel(), device=DEVICE))
    return entropy(doubled, labels) + entropy(logits, labels)


def read_without_autograd(logits, labels):
    with torch.no_grad():
        largest = (logits * 2).max()
    return entropy(logits, labels) / largest


FOLLOWED = [
    lambda x, y: entropy(x[..., :-1, :].contiguous(), y[:, 1:]),
    lambda x, y: entropy(3 * F.tanh(x.float() / 2) / 1.5, y, reduction="none").square().mean(),
    lambda x, y: entropy(x[:1].to(DEVICE), y[:1]) + entropy(-2 * x, y),
]
NOT_FOLLOWED = [
    lambda x, y: entropy(x, y) + x.logsumexp(-1).square().mean(),  # A z-loss.
    lambda x, y: entropy(x[..., :80], y),
    lambda x, y: entropy(x.tanh().tanh(), y),
    lambda x, y: entropy(x * torch.linspace(1, 2, VOCABULARY, device=DEVICE), y),
    lambda x, y: entropy(x.bfloat16().float(), y),
    lambda x, y: entropy(x.view(SEQUENCES, VOCABULARY, LENGTH).transpose(1, 2), y),
    lambda x, y: entropy(x, y, label_smoothing=0.1),
    lambda x, y: entropy(x, y, weight=torch.linspace(1, 2, VOCABULARY, device=DEVICE)),
    lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    written_in_place,
    read_without_autograd,
]


def test_code_between_the_head_and_the_loss_is_followed_or_gets_real_logits():
    pair = custom_pair()
    for loss_of in (*FOLLOWED, *NOT_FOLLOWED):
        fused = loss_of in FOLLOWED
        compare(pair, fused, lambda model, inputs, loss_of=loss_of: model(loss_of, **inputs))


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.shape = logits.shape
        return logits.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


def test_what_cannot_be_followed_is_refused():
    model = custom_pair().model
    loss, _ = model(lambda logits, _: OwnKernel.apply(logits), **inputs_of(0))
    with pytest.raises(RuntimeError, match=r"custom autograd function.*fuse_loss=False"):
        loss.backward()
    kept = []
    model(lambda logits, labels: kept.append(logits) or entropy(logits, labels), **inputs_of(0))
    with pytest.raises(RuntimeError, match=r"after its forward.*fuse_loss=False"):
        kept[0].sum()


@pytest.mark.parametrize("keep_fp32", [(), "lm_head"])
def test_the_dtypes_under_autocast_are_the_models_own(keep_fp32):
    precision = tsharded.Precision(compute="bf16" if keep_fp32 else "fp32", keep_fp32=keep_fp32)
    dtypes = []

    def loss_of(logits, labels):
        dtypes.append(logits.dtype)
        return torch.stack([entropy(logits, labels), logits.float().square().mean()])

    results = []
    for fuse_loss in (True, False):
        model = custom_pair(precision=precision, fuse_loss=fuse_loss).model
        with torch.autocast(DEVICE, torch.bfloat16):
            results.append(model(loss_of, **inputs_of(0)))
    assert dtypes == [torch.float32 if keep_fp32 else torch.bfloat16] * 2
    torch.testing.assert_close(*results)


def test_a_model_without_a_head_is_refused_and_left_whole():
    model = Stack().to(DEVICE)
    with pytest.raises(ValueError, match=r"Stack has no head.*linear_cross_entropy"):
        tsharded.shard(model, fuse_loss=True)
    assert type(model.head.weight) is nn.Parameter


@pytest.mark.slow
@pytest.mark.parametrize("whole_model", [False, True])
def test_compiled_blocks_keep_the_fused_loss_and_a_compiled_model_has_logits(whole_model):
    pair = pair_of(build(), units=[hf.models.llama.modeling_llama.LlamaDecoderLayer])
    for module in [pair.model] if whole_model else pair.model.model.layers:
        module.compile(backend="eager")

    def step(model, batch):
        output = model(**inputs_of(batch.rank), use_cache=False)
        output.loss.backward()
        return output.logits

    logits, _ = pair.backward_on_own_batch(step)
    pair.check_gradients()
    assert (logits is not None) == whole_model
