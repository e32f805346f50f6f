"""The names of the files that loaders start from."""

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
RECEIPT = "adapterctl_receipt.json"
ENTRY_POINTS = (MODEL_CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
