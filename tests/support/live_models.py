"""Tiny models for the tests of `adapterctl.live`. Odd sizes do not divide evenly between ranks."""

import contextlib

import peft
import tokenizers
import torch
import transformers as tf

from tests.support.models import VOCABULARY, disturb, tiny_model

IMAGE_TOKEN = VOCABULARY - 1


def llava():
    torch.manual_seed(0)
    sizes = {"intermediate_size": 11, "num_hidden_layers": 1}
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(
            hidden_size=9, num_attention_heads=3, image_size=4, patch_size=2, **sizes
        ),
        text_config=tf.LlamaConfig(vocab_size=VOCABULARY, hidden_size=16, num_attention_heads=2, **sizes),
        image_token_id=IMAGE_TOKEN,
        vision_feature_layer=-1,
        tie_word_embeddings=False,
    )
    model = tf.LlavaForConditionalGeneration(config)
    disturb(model.parameters(), 0.05)
    return model


def image_batch(dtype=torch.float32, seed=0):
    tokens = torch.tensor([[1, *[IMAGE_TOKEN] * 4, 5, 6, 7 + seed]])
    pixels = torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens, "pixel_values": pixels.to(dtype)}


def flux(dtype=torch.float32, adapters=True, **settings):
    """A frozen Flux transformer with the trainable adapters `style` and `subject`."""
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=6,
        pooled_projection_dim=5,
        axes_dims_rope=(2, 2, 4),
    )
    model.requires_grad_(False).to(dtype)
    if not adapters:
        return model
    style = {"r": 2, "lora_alpha": 8, "target_modules": ["to_q", "to_v"], **settings}
    model.add_adapter(peft.LoraConfig(**style), "style")
    model.add_adapter(peft.LoraConfig(r=3, lora_alpha=1, target_modules=["to_q", "proj_mlp"]), "subject")
    model.set_adapter(["style", "subject"])
    return model


def flux_output(model, dtype=torch.float32):
    generator = torch.Generator().manual_seed(3)
    return model(
        hidden_states=torch.randn(1, 4, 4, generator=generator).to(dtype),
        encoder_hidden_states=torch.randn(1, 3, 6, generator=generator).to(dtype),
        pooled_projections=torch.randn(1, 5, generator=generator).to(dtype),
        timestep=torch.tensor([0.5]),
        img_ids=torch.zeros(4, 3),
        txt_ids=torch.zeros(3, 3),
    ).sample


def tokenizer(*more_words):
    words = ["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz", *more_words]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")


def save_base(folder, model=None):
    model = model or tiny_model()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def copies(tensors):
    return {name: tensor.detach().clone() for name, tensor in dict(tensors).items()}


def assert_equal_tensors(found, expected):
    assert found.keys() == expected.keys()
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@contextlib.contextmanager
def one_rank():
    """A process group of this process alone, which DDP needs."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
