"""The names of the files that loaders start from."""

import re

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
RECEIPT = "adapterctl_receipt.json"
HEADER_RECEIPT = "adapterctl_receipt"
MODEL_CARD = "README.md"
ENTRY_POINTS = (MODEL_CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)

HUB_SNAPSHOT = re.compile(r"models--(.+?)--(.+?)/snapshots/([0-9a-f]{40})/?(.*)")
"""A place in the Hub's cache: the owner, the repository, the commit, and the path inside."""

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
