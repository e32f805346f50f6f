"""axolotl's shard-by-shard merge, without its training stack: `axolotl_merge.py BASE ADAPTER OUTPUT`."""

import sys

from axolotl.cli.utils.lora_merge import merge_lora_sharded_efficient

merge_lora_sharded_efficient(*sys.argv[1:])
