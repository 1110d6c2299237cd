"""Our trainers and TRL's own, with the same arguments and on the same ranks."""

import random
import warnings
from functools import partial

import torch

import tsharded
from tests.cli.inputs import character_tokenizer
from tests.hf.support import assert_same_logs, launched, logged
from tests.models import build
from tests.parity import assert_close
from tests.pool import DEVICE

KINDS = ["SFT", "DPO", "GRPO", "Reward"]
TIMINGS = ("runtime", "per_second", "step_time", "flos")


def save_models(folder):
    import transformers

    llama = build("llama", hidden=384).cpu()
    llama.generation_config.max_new_tokens = 7
    llama.config.num_labels = 1
    scorer = transformers.LlamaForSequenceClassification(llama.config)
    scorer.save_pretrained(folder / "scorer")
    llama.save_pretrained(folder / "llama")
    llama.bfloat16().save_pretrained(folder / "bf16")
    for name in ("scorer", "llama", "bf16"):
        character_tokenizer().save_pretrained(folder / name)
    return folder


def dataset(kind, count, seed=0):
    """Texts of many lengths, so that no two microbatches weigh the same."""
    import datasets

    source = random.Random(seed)
    columns = {"SFT": ["prompt", "completion"], "GRPO": ["prompt"]}
    names = columns.get(kind, ["prompt", "chosen", "rejected"])

    def text():
        return "".join(source.choices("abcdefgh ", k=source.randint(2, 9)))

    return datasets.Dataset.from_list([{name: text() for name in names} for _ in range(count)])


def letters(completions, **_):
    return [sum(map(str.isalpha, text)) + 0.1 * len(set(text)) for text in completions]


def lora(**options):
    import peft

    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)


def opened(folder, dtype="float32"):
    import transformers

    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, dtype=dtype)


def with_trained_adapter(folder):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(opened(folder), lora(init_lora_weights=False))


def config(kind, folder, **options):
    import trl

    defaults = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "optim": "sgd",  # Adam would magnify rounding where a gradient is near zero.
        "learning_rate": 0.1,
        "bf16": False,
        "pad_to_multiple_of": None,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    }
    if kind == "GRPO":
        # With many stop tokens, ranks finish generating at different times.
        stops = {"eos_token_id": list(range(2, 30))}
        defaults |= {"num_generations": 2, "max_completion_length": 6, "generation_kwargs": stops}
    args = getattr(trl, f"{kind}Config")(str(folder), **defaults | options)
    args._n_gpu = min(args.n_gpu, 1)
    return args


def trainer_for(kind, model, args, stock=False, **given):
    import datasets
    import transformers
    import trl

    import tsharded.trl

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    defaults = {"train_dataset": dataset(kind, 24), "eval_dataset": dataset(kind, 4, seed=1)}
    if kind == "GRPO":
        defaults["reward_funcs"] = letters
    if stock:
        given.pop("shard_options", None)
    model = model if isinstance(model, torch.nn.Module) else str(model)
    trainer_class = getattr(trl if stock else tsharded.trl, f"{kind}Trainer")
    trainer = trainer_class(model, args=args, **defaults | given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(kind, model, folder, given=dict, stock=False, resume=None, then=None, **options):
    """Each trainer needs its own objects, so `given` is a function, and `model` may be one."""
    with launched(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args = config(kind, folder, **options)
        trainer = trainer_for(
            kind, model() if isinstance(model, partial) else model, args, stock, **given()
        )
        trainer.train(resume)
        if then is not None:
            then(trainer)
    return trainer


def assert_is_sharded(model):
    assert all(param.to_local().numel() < param.numel() for param in model.model.parameters())


def assert_same_weights(sharded, whole):
    state = tsharded.full_state_dict(sharded)
    assert list(state) == list(whole.state_dict())
    for name, weight in whole.state_dict().items():
        assert_close(state[name], weight.float() if weight.is_floating_point() else weight, name)


def assert_matches_stock(kind, model, folder, given=dict, only_ours=(), left_out=(), **options):
    """Compares every weight, and every logged figure but those `left_out`. Returns the trainers."""
    ours = train(kind, model, folder / "ours", given, **options | dict(only_ours))
    theirs = train(kind, model, folder / "theirs", given, stock=True, **options)
    assert logged(theirs, "grad_norm").max() * theirs.args.learning_rate > 1e-3
    assert_same_logs(ours, theirs, ["grad_norm"], tolerance=1e-4)
    for key in {key for line in theirs.state.log_history for key in line}:
        if not any(word in key for word in (*TIMINGS, *left_out)):
            torch.testing.assert_close(
                logged(ours, key), logged(theirs, key), rtol=1e-5, atol=1e-5, msg=key
            )
    assert_same_weights(ours.model, theirs.model)
    return ours, theirs
