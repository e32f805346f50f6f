"""The kinds that have a streaming formula."""

from adapterctl.adapters.kind import Kind
from adapterctl.adapters.kinds import ia3, lora, lycoris

KINDS: dict[str, Kind] = {}
"""By `peft_type`."""
ROLES: dict[str, Kind] = {}
CONFIG_FIELDS: set[str] = set()


def register(kind: Kind) -> None:
    KINDS[kind.method] = kind
    ROLES.update(dict.fromkeys(kind.roles, kind))
    CONFIG_FIELDS.update(filter(None, (kind.alpha_field, *kind.config_fields, *kind.shape_fields)))


for _kind in (lora.LORA, lora.ADALORA, lycoris.LOHA, lycoris.LOKR, ia3.KIND, lora.TOKENS):
    register(_kind)
