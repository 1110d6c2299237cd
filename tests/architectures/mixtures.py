"""How far each language model that is a mixture of experts is fused. docs/moe.md sums it up."""

import re

import tsharded
from tsharded.interop._experts import implementation_of

# Every block is fused as a whole. In the others, `unfused` says what else than experts keeps it.
WHOLE = """
    AriaText Cohere2Moe Dots1 ExaoneMoe FlexOlmo Glm4Moe GraniteMoe GraniteMoeShared HYV3 Kolibri1
    Mellum MiniMaxM2 Mixtral Olmoe Phimoe Qwen2Moe Qwen3Moe SolarOpen
"""

# Their tokens are sorted, multiplied and combined by us, around their own activation.
OWN_ACTIVATION = {
    "Ergo": "has a norm after each expert",
    "Inkling2": "uses `act_fn`",
    "Inkling2Loop": "uses `act_fn`",
}

# Their experts do not ask transformers' registry how to run, and so run their own code.
OWN_EXPERTS = ("Dbrx", "JetMoe", "Llama4")


def check_fusion(class_name, model):
    """After a step by default: the experts of a mixture are fused, unless it is listed above."""
    name = class_name.removesuffix("ForCausalLM")
    kinds = (f"{path} {type(module).__name__}" for path, module in model.named_modules())
    if not any(re.search("expert", kind, re.IGNORECASE) for kind in kinds):
        return
    reasons = tsharded.unfused(model)
    assert (not reasons) == (name in WHOLE.split()), reasons
    ours = list(filter(None, map(implementation_of, model.modules())))
    assert (not ours) == (name in OWN_EXPERTS)
    for reason in (implementation.why_not_fused() for implementation in ours):
        if name in OWN_ACTIVATION:
            assert OWN_ACTIVATION[name] in reason
            assert any(reason in each for each in reasons.values())
        else:
            assert reason is None
