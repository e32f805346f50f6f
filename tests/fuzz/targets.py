"""Each parser as a function of bytes. It may succeed or raise one of our errors, and do nothing else."""

import contextlib
import io
import struct
import zipfile

import adapterctl


def _use_adapter(path):
    def use(folder, output):
        reading = {"base": folder / "base", "alpha": None if path == "adapter" else 4}
        adapterctl.inspect(folder / path, **reading)
        adapterctl.check(folder / path, for_="vllm", **reading)
        adapterctl.merge(folder / path, output=output, dry_run=True, **reading)
        adapterctl.remap_keys(folder / path, output=output, dry_run=True, alpha=reading["alpha"])

    return use


def _use_gguf(folder, output):
    adapter, base = folder / "adapter.gguf", folder / "base.gguf"
    adapterctl.inspect(base)
    adapterctl.check(base)
    adapterctl.check(adapter, base=base)
    adapterctl.remap_keys(adapter, base=base, output=output, dry_run=True)
    adapterctl.merge(
        adapter, base=base, tokenizer=folder / "tokenizer", output=f"{output}.gguf", dry_run=True
    )


def _use_rules(folder, output):
    adapterctl.remap_keys(folder / "base", rules=folder / "rules.yaml", output=output, dry_run=True)


# The file, the part of it that is replaced, and what is then run.
TARGETS = {
    "header": ("adapter/adapter_model.safetensors", "header", _use_adapter("adapter")),
    "adapter-config": ("adapter/adapter_config.json", "all", _use_adapter("adapter")),
    "model-config": ("base/config.json", "all", _use_adapter("adapter")),
    "index": ("base/model.safetensors.index.json", "all", _use_adapter("adapter")),
    "rules": ("rules.yaml", "all", _use_rules),
    "pickle": ("zip.pt", "pickle", _use_adapter("zip.pt")),
    "zip": ("zip.pt", "all", _use_adapter("zip.pt")),
    "legacy": ("legacy.pt", "all", _use_adapter("legacy.pt")),
    "zero-model": ("zero/zero_pp_rank_0_mp_rank_00_model_states.pt", "pickle", _use_adapter("zero")),
    "zero-optimizer": ("zero/zero_pp_rank_0_mp_rank_00_optim_states.pt", "pickle", _use_adapter("zero")),
    "gguf-adapter": ("adapter.gguf", "all", _use_gguf),
    "gguf-model": ("base.gguf", "all", _use_gguf),
    "dcp": ("dcp/.metadata", "all", _use_adapter("dcp")),
}


class Target:
    def __init__(self, name, folder):
        file, self._part, self._use = TARGETS[name]
        self._folder, self._path = folder, folder / file
        self._original = self.seed = self._path.read_bytes()
        if self._part == "header":
            self.seed = self._original[8 : 8 + struct.unpack_from("<Q", self._original)[0]]
        elif self._part == "pickle":
            archive = zipfile.ZipFile(io.BytesIO(self._original))
            self._members = {name: archive.read(name) for name in archive.namelist()}
            self._pickle = next(name for name in self._members if name.endswith("data.pkl"))
            self.seed = self._members[self._pickle]

    def accepts(self, data):
        self._path.write_bytes(self._wrapped(data))
        try:
            with contextlib.suppress(adapterctl.AdapterctlError):
                self._use(self._folder, self._folder / "output")
                return True
            return False
        finally:
            self._path.write_bytes(self._original)

    def _wrapped(self, data):
        """Lengths and checksums are put right, or few inputs would get past them."""
        if self._part == "header":
            return struct.pack("<Q", len(data)) + data + self._original[8 + len(self.seed) :]
        if self._part == "all":
            return data
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in (self._members | {self._pickle: data}).items():
                archive.writestr(name, content)
        return buffer.getvalue()
