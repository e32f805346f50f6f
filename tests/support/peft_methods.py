"""Every peft method that can be merged, with settings that fit the tiny models."""

import peft

from tests.support.models import trained

TARGETS = ["q_proj", "v_proj", "up_proj", "down_proj"]
_SETTINGS = {
    "ADALORA": {"init_r": 4, "target_r": 2, "total_step": 10},
    "BEFT": {"target_modules": ["q_proj", "v_proj"]},
    "BOFT": {"boft_block_size": 4, "boft_n_butterfly_factor": 1},
    "C3A": {"block_size": 4},
    "FOURIERFT": {"n_frequency": 20},
    "GRALORA": {"r": 4, "gralora_k": 2},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "MISS": {"r": 4},
    "HRA": {"r": 2},
    "OFT": {"r": 0, "oft_block_size": 4},
    "OSF": {"effective_rank": 3},
    "PSOFT": {"r": 4},
    "ROAD": {"group_size": 4},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 5]},
    "VBLORA": {"r": 2, "vector_length": 4, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 20},
}
_VARIANTS = {
    "DORA": ("LORA", {"use_dora": True}),
    "KASA": ("LORA", {"kasa_config": {}}),
    "BDLORA": (
        "LORA",
        {
            "use_bdlora": {
                "target_modules_bd_a": ["q_proj", "v_proj"],
                "target_modules_bd_b": ["up_proj", "down_proj"],
                "nblocks": 2,
            }
        },
    ),
    "VERA_SEEDED": ("VERA", {"save_projection": False}),
    "VBLORA_TOPK": ("VBLORA", {**_SETTINGS["VBLORA"], "save_only_topk_weights": True}),
}
# These cannot be merged, but for AdaMSS, which needs scikit-learn.
_LEFT_OUT = ("ADAMSS", "ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")
METHODS = [
    *(
        method.value
        for method, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
        if not issubclass(config, peft.PromptLearningConfig) and method not in _LEFT_OUT
    ),
    *_VARIANTS,
]


def method_config(name, **settings):
    method, own = _VARIANTS.get(name, (name, _SETTINGS.get(name, {})))
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    rank = {"r": 2} if "r" in config_class.__dataclass_fields__ and method != "ADALORA" else {}
    return config_class(**{"target_modules": TARGETS, **rank, **own, **settings})


def save_trained(folder, model, name, seed=1, **settings):
    """Saves an adapter of the method `name` in `folder`, and returns the peft model."""
    wrapped = trained(model, method_config(name, **settings), seed)
    wrapped.save_pretrained(folder)
    return wrapped
