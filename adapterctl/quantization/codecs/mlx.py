"""MLX's quantized models: integers with a scale and a bias for each group, and MXFP4, MXFP8 and NVFP4."""

from collections.abc import Iterable

from adapterctl.architectures.part import Part
from adapterctl.quantization.codec import FLOATS, Codec, Decoding, Settings
from adapterctl.quantization.views import E2M1, Grid, UnpackedAcross, map_matrices
from adapterctl.storage.text import as_section
from adapterctl.tensors import BY_NAME, F8_E4M3, F8_E8M0, U8, TensorRef, views

_FIELDS = "group_size bits mode"
_MODES = {"affine": (64, 4), "mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}
"""The usual group size and bits of each."""


def decode(decoding: Decoding) -> None:
    # Any other key is the path of a module, with settings of its own or a flag.
    modules = [module for module in decoding.stems(".scales") if f"{module}.weight" in decoding.unclaimed]
    others = {key: value for key, value in decoding.settings.items() if "." not in key and key not in modules}
    decoding.doubt_fields(others, _FIELDS)
    for module in modules:
        own = decoding.settings.get(module)
        _decode(decoding, module, own if isinstance(own, dict) else decoding.settings)
        decoding.doubt_fields(as_section(own), _FIELDS)


def _decode(decoding: Decoding, module: str, settings: Settings) -> None:
    name = f"{module}.weight"
    words = decoding.take(name, [BY_NAME["uint32"]], axes=(2, 3))
    if (mode := str(settings.get("mode", "affine"))) not in _MODES:
        raise decoding.undecoded(f"quantized in MLX's {mode} mode")
    size, bits = settings.get("group_size") or _MODES[mode][0], settings.get("bits") or _MODES[mode][1]
    is_sound = size in (16, 32, 64, 128) and bits in (range(1, 9) if mode == "affine" else _MODES[mode][1:])
    if not is_sound or words.shape[-1] * 32 % (bits * size):
        raise decoding.damaged(name, f"does not hold groups of {size} codes of {bits} bits")
    columns, block = int(words.shape[-1] * 32 // bits), (1, int(size))
    shape = (*words.shape[:-1], columns // block[1])
    meant = F8_E4M3 if mode == "nvfp4" else F8_E8M0
    scales = decoding.take_scales(f"{module}.scales", FLOATS if mode == "affine" else [U8], shape, meant)
    biases = [decoding.take(f"{module}.biases", FLOATS, shape)] if mode == "affine" else []

    def decode_matrix(part: TensorRef, cells: TensorRef, added: TensorRef | None = None) -> Grid:
        if mode == "mxfp8":
            return Grid(views.reshape(views.reinterpret(part, F8_E4M3), (part.rows, columns)), cells, block)
        codes = UnpackedAcross(part, int(bits), columns)
        return Grid(codes, cells, block, table=None if biases else E2M1, biases=added)

    format = f"mlx-{f'int{bits}' if biases else mode}"
    decoding.put(name, format, map_matrices(decode_matrix, words, scales, *biases))


def _find_settings(base: Part) -> Settings | None:
    settings = base.config.get("quantization")
    return settings if isinstance(settings, dict) and "group_size" in settings else None


CODEC = Codec(
    "mlx", decode, find_settings=_find_settings, config_keys=("quantization", "quantize_activations")
)


def is_rescaled(base: Part, saved: Iterable[str]) -> bool:
    """Whether mlx-lm's conversion changed the values of its matrices, or of any norms among `saved`."""
    has_shifted_norms = base.model_type.startswith(("qwen3_5", "qwen3_next", "step3p5"))
    has_changed_norms = has_shifted_norms and any("norm" in name for name in saved)
    return (base.model_type == "falcon_h1" or has_changed_norms) and _find_settings(base) is not None
