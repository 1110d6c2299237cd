"""A rank's global random generators: torch's on the CPU and on its GPU, Python's and numpy's."""

import hashlib
import json
import random
from typing import Any

import numpy as np
import torch

from tsharded.checkpoint.json_codec import decode, encode


def capture(device: torch.device) -> str:
    """Return the state of all of the generators, as JSON."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state().numpy(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device).numpy()
    return json.dumps(encode(state, "the random state"), separators=(",", ":"))


def prepare(saved: str, rank: int, same_world_size: bool, device: torch.device) -> dict[str, Any]:
    """Return the state for `restore`, after trying it on spare generators so that it cannot fail.

    A generator with no state of its own in the checkpoint is seeded from `saved` and the rank.
    """
    state = decode(json.loads(saved)) if same_world_size else {}
    digest = hashlib.sha256(f"{rank} {saved}".encode()).digest()
    seed = int.from_bytes(digest[:8])

    python = random.Random(seed)
    if "python" in state:
        python.setstate(state["python"])
    bits = type(np.random.get_bit_generator())  # type: ignore[attr-defined]
    numpy = np.random.RandomState(bits(seed))
    if "numpy" in state and state["numpy"]["bit_generator"] == bits.__name__:
        numpy.set_state(state["numpy"])
    result = {"python": python.getstate(), "numpy": numpy.get_state(legacy=False)}
    for each in {torch.device("cpu"), device}:
        generator = torch.Generator(each).manual_seed(seed)
        if each.type in state:
            generator.set_state(torch.from_numpy(state[each.type]))
        result[each.type] = generator.get_state()
    return result


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
