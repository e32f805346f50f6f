"""GPTQ, AWQ and ChatGLM's format: integers, with a scale for each group of inputs or for each row."""

from adapterctl.architectures.part import Part
from adapterctl.quantization.codec import FLOATS, Codec, Decoding, Settings, parse_block
from adapterctl.quantization.views import Flipped, Grid, UnpackedAcross, UnpackedDown
from adapterctl.storage.text import as_flag, as_number
from adapterctl.tensors import I8, I32, I64, Array, views

_OWN_TENSORS = r"(^|\.)(qweight|qzeros|g_idx)"
_FIELDS = """
    bits wbits w_bit group_size q_group_size desc_act sym zero_point method format checkpoint_format version
    is_marlin_format rotation backend pack_dtype meta dynamic lm_head static_groups act_group_aware
    true_sequential damp_percent damp_auto_increment mse dataset tokenizer batch_size pad_token_id
    model_seqlen max_input_length cache_block_outputs block_name_to_quantize modules_in_block_to_quantize
    module_name_preceding_first_block model_name_or_path model_file_base_name use_cuda_fp16 use_exllama
    disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse
    autoround_version provider data_type iters lr minmax_lr nsamples seqlen amp scale_dtype low_gpu_mem_usage
    enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning gradient_accumulate_steps train_bs
    quant_block_list to_quant_block_names extra_config hyb_act parallel_packing v2 v2_alpha v2_memory_device
"""
"""What transformers, optimum, GPTQModel, AutoGPTQ, AutoAWQ and AutoRound write."""
_BITS = (2, 3, 4, 8)
_WITHOUT_BIASES = ("llama", "mistral", "mixtral")


def decode_gptq(decoding: Decoding) -> None:
    """Decode GPTQ: 2, 3, 4 or 8 bits, packed along the inputs."""
    layout = decoding.setting("checkpoint_format", "format", default="gptq")
    if as_flag(decoding.settings.get("is_marlin_format")):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise decoding.undecoded(f"a GPTQ model in the {layout} layout")
    if decoding.settings.get("rotation"):
        raise decoding.undecoded("a GPTQ model with rotated weights")
    modules = decoding.stems(".qweight")
    for module in modules:
        _decode_gptq(decoding, module, _LessOne if layout == "gptq" else UnpackedDown)
    _drop_added_biases(decoding, modules)


def _decode_gptq(decoding: Decoding, module: str, zero_points: type[UnpackedDown]) -> None:
    packed = decoding.take(f"{module}.qweight", [I32], axes=[2])
    zeros = decoding.take(f"{module}.qzeros", [I32], axes=[2])
    outputs = packed.columns
    scales = decoding.take(f"{module}.scales", FLOATS, (zeros.rows, outputs))
    # The config's `dynamic` may give each module a width of its own, so the shapes decide.
    bits, rest = divmod(zeros.columns * 32, outputs)
    if rest or bits not in _BITS or packed.rows * 32 % bits:
        cause = f"has the shape {list(zeros.shape)} and does not hold codes of 2, 3, 4 or 8 bits"
        raise decoding.damaged(f"{module}.qzeros", cause)
    inputs = packed.rows * 32 // bits
    groups = decoding.take_any(f"{module}.g_idx", (I32, I64), (inputs,))
    if groups is None and as_flag(decoding.settings.get("desc_act")):
        raise decoding.damaged(f"{module}.g_idx", "is missing")
    stated = parse_block([1, decoding.settings.get("group_size")])
    block = decoding.find_block(f"{module}.scales", (outputs, inputs), (outputs, scales.rows), stated)
    codes = UnpackedAcross(Flipped(packed), bits, inputs)
    grid = Grid(codes, Flipped(scales), block, zero_points(Flipped(zeros), bits, outputs), groups=groups)
    values = decoding.as_stored(module, views.cast(grid, scales.dtype))
    decoding.put(f"{module}.weight", "gptq", values, packed=f"{module}.qweight")


class _LessOne(UnpackedDown):
    """The first layout's zero points. Each is stored less one, taken from whole words, so a zero borrows."""

    def read_words(self, start: int, stop: int) -> Array:
        words = super().read_words(start, stop)
        if self.bits != 3:
            words += words.dtype.type(0xFFFFFFFF // ((1 << self.bits) - 1))
        return words

    def read_rows(self, start: int, stop: int) -> Array:
        zeros = super().read_rows(start, stop)
        return (zeros + 1) & 7 if self.bits == 3 else zeros


def _drop_added_biases(decoding: Decoding, modules: list[str]) -> None:
    """Drop the biases of zeros that AutoGPTQ gave every layer. Servers refuse them in a float model."""
    base = decoding.base
    if base.model_type not in _WITHOUT_BIASES or any(map(base.config.get, ("attention_bias", "mlp_bias"))):
        return
    biases = {f"{module}.bias": decoding.unclaimed.get(f"{module}.bias") for module in modules}
    added = [name for name, bias in biases.items() if bias and bias.nbytes < 1 << 20 and not any(bias.read())]
    decoding.drop(added, "bias tensor", "of zeros that GPTQ added")


GPTQ = Codec(
    "gptq", decode_gptq, own_tensors=_OWN_TENSORS, fields=_FIELDS, settings_file="quantize_config.json"
)


# A word holds the even outputs of eight, then the odd ones.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def decode_awq(decoding: Decoding) -> None:
    """Decode AWQ's GEMM layout: 4 bits, packed along the outputs."""
    layout = decoding.setting("version", "checkpoint_format", "format", default="gemm")
    if decoding.setting("backend", default="") == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise decoding.undecoded(f"an AWQ model in the {layout} layout")
    for module in decoding.stems(".qweight"):
        _decode_awq(decoding, module)
    if scaled := decoding.stems(".scales"):
        raise decoding.unsupported(
            "is an AWQ model with scaled activations, which a floating-point model cannot hold", scaled
        )


def _decode_awq(decoding: Decoding, module: str) -> None:
    packed = decoding.take(f"{module}.qweight", [I32], axes=[2])
    scales = decoding.take(f"{module}.scales", FLOATS, axes=[2])
    inputs, outputs = packed.rows, packed.columns * len(_PLACES)
    stated = parse_block([1, decoding.settings.get("group_size") or decoding.settings.get("q_group_size")])
    block = decoding.find_block(f"{module}.scales", (outputs, inputs), (outputs, scales.rows), stated)
    if scales.columns != outputs:
        raise decoding.misfit(f"{module}.scales", (outputs, inputs))
    points = decoding.take(f"{module}.qzeros", [I32], (scales.rows, packed.columns))
    codes, zeros = (UnpackedDown(Flipped(words), 4, outputs, _PLACES) for words in (packed, points))
    values = views.cast(Grid(codes, Flipped(scales), block, zeros), scales.dtype)
    decoding.put(f"{module}.weight", "awq", decoding.as_stored(module, values), packed=f"{module}.qweight")


AWQ = Codec("awq", decode_awq, own_tensors=_OWN_TENSORS, fields=_FIELDS, settings_file="quant_config.json")


def decode_chatglm(decoding: Decoding) -> None:
    """Decode ChatGLM's own format: int8 codes, and a scale for each row."""
    modules = decoding.stems(".weight_scale")
    bits = as_number(decoding.settings.get("quantization_bit"))
    # The int4 packing exists only as CUDA binaries, so there is nothing to check a decoder against.
    if modules and bits != 8:
        raise decoding.undecoded(f"quantized with ChatGLM's int{bits}")
    for module in modules:
        name = f"{module}.weight"
        codes = decoding.take(name, [I8], axes=[2])
        scales = decoding.take(f"{name}_scale", FLOATS, (codes.rows, 1))
        values = views.cast(Grid(codes, scales, (1, codes.columns)), scales.dtype)
        decoding.put(name, "chatglm-int8", values)


def _find_settings(base: Part) -> Settings | None:
    is_quantized = base.model_type == "chatglm" and as_number(base.config.get("quantization_bit"))
    return base.config if is_quantized else None


CHATGLM = Codec("chatglm", decode_chatglm, find_settings=_find_settings, plain_values={"quantization_bit": 0})
