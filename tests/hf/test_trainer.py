"""Our Trainer beside transformers' own, which has the whole model and the same global batch."""

import copy
import inspect
from functools import cache

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.hf.support import (
    arguments,
    assert_same_logs,
    collate,
    launched,
    logged,
    sharded_llama,
    texts,
    trainer_for,
    with_lora,
)
from tests.hsdp.support import counting_averages
from tests.models import build
from tests.pairs import slow
from tests.parity import assert_close
from tests.scale.layouts import mesh_for
from tsharded.hooks.module import state_of


def train_alone(model, folder, extra=None, **options):
    """The reference: one process, no accumulation."""
    import transformers

    with launched(alone=True):
        args = arguments(folder, **options)
        trainer = trainer_for(model, args, transformers.Trainer, **extra or {})
        assert trainer.accelerator.num_processes == 1
        trainer.train()
    return trainer


@cache
def reference(**options):
    return train_alone(build("llama"), ".", **options)


def train(model, folder, extra=None, **options):
    with launched():
        trainer = trainer_for(model, arguments(folder, **options), **extra or {})
        trainer.train()
    return trainer


@pytest.mark.ranks(1, 2, 3)
def test_losses_and_norms_are_those_of_one_unsharded_process(tmp_path):
    ours, theirs = train(sharded_llama(), tmp_path, max_steps=10), reference(max_steps=10)
    assert type(ours.optimizer.optimizer) is tsharded.AdamW
    assert logged(theirs, "grad_norm").min() > 1  # So every step is clipped.
    assert_same_logs(ours, theirs, ("loss", "grad_norm", "learning_rate"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("max_grad_norm", [*slow(0.0), 0.3])
def test_weights_under_sgd(tmp_path, max_grad_norm):
    options = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": max_grad_norm}
    ours, theirs = train(sharded_llama(), tmp_path, **options), reference(**options)
    assert_same_logs(ours, theirs)
    for name, weight in tsharded.full_state_dict(ours.model).items():
        assert_close(weight, theirs.model.state_dict()[name], name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optim", ["adagrad", *slow("adamw_torch", "rmsprop")])
def test_the_other_named_optimizers(tmp_path, optim):
    options = {"optim": optim, "learning_rate": 1e-4, "max_steps": 3}
    assert_same_logs(train(sharded_llama(), tmp_path, **options), reference(**options))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [tsharded.AdamW, torch.optim.AdamW])
def test_an_optimizer_of_your_own(tmp_path, kind):
    def own(model, kind):
        return model, tmp_path, {"optimizers": (kind(model.parameters(), lr=1e-2), None)}

    ours = train(*own(sharded_llama(), kind))
    assert_same_logs(ours, train_alone(*own(build("llama"), torch.optim.AdamW)), tolerance=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("precision", "given"),
    [
        ("bf16", "sharded"),
        pytest.param("fp16", "sharded", marks=pytest.mark.slow),
        ("bf16", "model_init"),
        ("fp16", "unsharded"),
    ],
)
def test_mixed_precision(tmp_path, precision, given):
    seen, options = set(), {precision: True}

    def make():
        model = sharded_llama(precision) if given == "sharded" else build("llama")
        model.lm_head.register_forward_hook(lambda head, *_: seen.add(head.weight.dtype))
        return model

    lazy = given == "model_init"
    ours = train(
        None if lazy else make(), tmp_path, {"model_init": make} if lazy else {}, **options
    )
    assert_same_logs(ours, reference(**options), tolerance=1e-2)
    assert seen == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert (ours.accelerator.scaler is not None) == (precision == "fp16")
    assert ours.model(input_ids=torch.tensor([[4, 5]])).logits.dtype == torch.float32


@pytest.mark.ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path):
    model = sharded_llama("fp16")
    before = tsharded.full_state_dict(model)
    if dist.get_rank() == 1:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1e4)
    trainer = train(model, tmp_path, fp16=True, max_steps=1)
    assert trainer.accelerator.scaler.get_scale() == 2.0**15
    assert all(torch.equal(before[k], v) for k, v in tsharded.full_state_dict(model).items())


@pytest.mark.ranks(2)
def test_a_copy_of_a_trainers_model_runs_on_its_own_weights(tmp_path):
    with launched():
        trainer = trainer_for(sharded_llama("bf16"), arguments(tmp_path, bf16=True, max_steps=1))
        frozen, tokens = copy.deepcopy(trainer.model), torch.tensor([[4, 5]])
        before = trainer.model(input_ids=tokens).logits
        trainer.train()
    assert torch.equal(frozen(input_ids=tokens).logits, before)
    assert not torch.equal(trainer.model(input_ids=tokens).logits, before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing_and_lora(tmp_path, lora):
    theirs = train_alone(with_lora(build("llama")), tmp_path) if lora else reference()
    model = tsharded.shard(with_lora(build("llama")), precision="fp32") if lora else sharded_llama()
    runs = []
    next(m for m in model.modules() if hasattr(m, "mlp")).input_layernorm.register_forward_hook(
        lambda *_: runs.append(1)
    )
    ours = train(model, tmp_path, gradient_checkpointing=True)
    assert len(runs) == 2 * 2 * 4  # Twice for each microbatch.
    assert_same_logs(ours, theirs)


def metrics(prediction):
    logits, labels = prediction.predictions, prediction.label_ids
    return {"rows": len(labels), "mean": float(abs(logits[labels != -100]).mean())}


@pytest.mark.ranks(2)
def test_evaluation_before_and_during_training_and_prediction(tmp_path):
    """Neither the ranks nor the batch divide the 11 examples."""
    import transformers

    def run(model, kind, alone=False):
        with launched(alone):
            args = arguments(tmp_path, eval_strategy="steps", eval_steps=2)
            trainer = trainer_for(model, args, kind, compute_metrics=metrics)
            first = trainer.evaluate(), trainer.evaluate(texts(12))
            trainer.train()
            return trainer, first, trainer.predict(texts(7, seed=2)).predictions

    ours, (odd, even), logits = run(sharded_llama(), None)
    theirs, (their_odd, their_even), their_logits = run(build("llama"), transformers.Trainer, True)
    assert odd["eval_rows"] == 11
    assert odd["eval_mean"] == pytest.approx(their_odd["eval_mean"], rel=1e-5)
    assert even["eval_loss"] == pytest.approx(their_even["eval_loss"], rel=1e-5)
    assert_same_logs(ours, theirs, ("loss", "grad_norm", "eval_rows", "eval_mean"))
    assert_close(torch.tensor(logits), torch.tensor(their_logits), tolerance=1e-3)
    with launched():  # On several ranks, Trainer's loss counts the repeats that fill a batch.
        unsharded = trainer_for(build("llama"), arguments(tmp_path), transformers.Trainer)
        assert odd["eval_loss"] == pytest.approx(unsharded.evaluate()["eval_loss"], rel=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("lora", "beams"), [(False, 1), (True, 2)])
def test_predict_with_generate_when_ranks_finish_at_different_times(tmp_path, lora, beams):
    import transformers

    from tsharded.hf import Seq2SeqTrainer

    def run(kind, prepare):
        model = with_lora(build("t5"), task_type="SEQ_2_SEQ_LM") if lora else build("t5")
        options = {"predict_with_generate": True, "generation_num_beams": beams}
        args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **options)
        trainer = trainer_for(prepare(model), args, kind)
        return trainer.predict(texts(7), max_new_tokens=2 + 3 * dist.get_rank())

    with launched():
        ours = run(Seq2SeqTrainer, lambda model: tsharded.shard(model, precision="fp32"))
        theirs = run(transformers.Seq2SeqTrainer, lambda model: model)
    assert len(ours.predictions) == 7
    assert (ours.predictions == theirs.predictions[:7]).all()  # It keeps the repeats.
    assert (ours.label_ids[:, :2] == collate(texts(7))["labels"][:, :2].numpy()).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("order", [1, -1])
def test_combining_with_a_subclass_that_adds_adapters_and_a_loss(tmp_path, order):
    import transformers

    from tsharded.hf import Trainer

    class Other(transformers.Trainer):
        def __init__(self, model, *args, **kwargs):
            super().__init__(with_lora(model), *args, **kwargs)

        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    both = type("Both", (Trainer, Other)[::order], {})
    ours = train(build("llama"), tmp_path, {"kind": both})
    assert tsharded.full_state_dict(ours.model)
    with launched(alone=True):
        theirs = trainer_for(build("llama"), arguments(tmp_path), Other)
        theirs.train()
    assert_same_logs(ours, theirs)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "given",
    [
        "sharded",
        pytest.param("whole", marks=pytest.mark.slow),
        pytest.param("model_init", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_model_trains_evaluates_and_saves_as_the_one_inside(given, tmp_path):
    import transformers

    graphs = []

    def make():
        model = sharded_llama() if given == "sharded" else build("llama")
        return torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)

    torch._dynamo.reset()
    options = {"bf16": True} if given == "whole" else {}
    with launched():
        args = arguments(tmp_path, **options)
        if given == "model_init":
            trainer = trainer_for(None, args, model_init=make)
        else:
            trainer = trainer_for(make(), args)
        trainer.train()
        assert graphs
        with torch.compiler.set_stance("force_eager"):
            assert trainer.evaluate()["eval_loss"] > 0
        trainer.save_model()
    assert_same_logs(trainer, reference(**options), tolerance=1e-2 if options else 2e-5)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(opened, tsharded.full_state_dict(trainer.model), rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_the_torch_compile_argument_compiles_the_model(tmp_path):
    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    with launched():
        args = arguments(tmp_path, torch_compile=True, torch_compile_backend="eager")
        trainer = trainer_for(build("llama"), args)
        trainer.train()
    assert counts["unique_graphs"] > before
    assert_same_logs(trainer, reference(), tolerance=2e-5)


@pytest.mark.ranks(2)
def test_transformers_still_has_each_method_that_is_overridden():
    import transformers

    from tsharded.hf import Trainer

    our_own = ("_prepare_model", "_shard", "_run_file_work", "_may_read_logits", "_share_batches")
    for kind in Trainer.__mro__[:2]:
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and name not in our_own:
                assert hasattr(transformers.Trainer, name), name


@pytest.mark.ranks(2)
def test_replicas_are_averaged_once_a_step(tmp_path):
    model = sharded_llama(mesh=mesh_for(1, 2, 1, 1)["replica", "shard"])
    with counting_averages() as averages:
        ours = train(model, tmp_path)
    assert averages.call_count == 4 * len(state_of(model).runtime.units)
    assert_same_logs(ours, reference())
