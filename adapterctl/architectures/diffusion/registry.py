"""The families that are built in. They are asked in this order."""

from __future__ import annotations

from adapterctl.architectures.diffusion.clip import CLIP
from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.flux import FLUX
from adapterctl.architectures.diffusion.stable_diffusion import UNET
from adapterctl.architectures.diffusion.t5 import T5

DENOISERS: list[Denoiser] = [UNET, FLUX]
TEXT_ENCODERS: list[TextEncoder] = [CLIP, T5]
