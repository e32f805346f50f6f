"""Runs ModelScope's copy of ChatGLM's code, under transformers 4: `python chatglm_port.py STEP FOLDER`.

`save` writes a tiny `base`, a `run` with a prefix, and its logits, for each case. `load` writes the logits of
each folder under the case's `outputs`.
"""

import sys
from pathlib import Path

import torch
from modelscope.models.nlp.chatglm.text_generation import ChatGLMForConditionalGeneration, ChatGLMTokenizer
from modelscope.models.nlp.chatglm2.text_generation import ChatGLM2ForConditionalGeneration
from transformers import PreTrainedModel

SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "torch_dtype": torch.float32}
SPECIAL_TOKENS = {"gmask_token_id": 40, "bos_token_id": 41, "mask_token_id": 42, "eos_token_id": 43}
GROUPS = {"multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 8}
VERSIONS = {
    "1": (ChatGLMForConditionalGeneration, {"vocab_size": 48, "inner_hidden_size": 24, **SPECIAL_TOKENS}),
    "2": (ChatGLM2ForConditionalGeneration, {"padded_vocab_size": 48, "ffn_hidden_size": 24, **GROUPS}),
}


def logits(model):
    return model.float().eval()(input_ids=torch.tensor([[5, 6, 40, 41, 7, 8]]), return_dict=True).logits


def save(folder, model_class, fields, projection):
    config = model_class.config_class(**SIZES, **fields, pre_seq_len=5, prefix_projection=projection)
    config.original_rope = config.use_cache = True
    model = model_class(config)
    model.tie_weights()  # As loading does.
    for parameter in model.parameters():
        parameter.copy_(torch.randn(parameter.shape) * 0.3)
    state = model.float().state_dict()
    for name, is_prefix in (("run", True), ("base", False)):
        (folder / name).mkdir(parents=True)
        kept = {key: tensor for key, tensor in state.items() if ("prefix_encoder" in key) == is_prefix}
        torch.save(kept, folder / name / "pytorch_model.bin")
    torch.save(logits(model), folder / "live.pt")
    config.pre_seq_len, config.prefix_projection = None, False
    config.save_pretrained(folder / "base")


def load(folder, model_class):
    for output in [folder / "base", *(folder / "outputs").iterdir()]:
        # ModelScope's own from_pretrained wants its hub's metadata; this one is what AutoModel calls.
        model = PreTrainedModel.from_pretrained.__func__(model_class, output)
        torch.save(logits(model), folder / f"{output.name}.pt")


if __name__ == "__main__":
    ChatGLMTokenizer.from_pretrained = lambda path: None  # This copy's model opens one, for chatting.
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for version, (model_class, fields) in VERSIONS.items():
        for projection in (False, True):
            case = Path(sys.argv[2], f"chatglm{version}-{projection}")
            save(case, model_class, fields, projection) if sys.argv[1] == "save" else load(case, model_class)
