"""What trainers of image models note in a LoRA's header: its trigger words, its base and its steps."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from adapterctl.storage.text import as_number

TAGS, PHRASE = "ss_tag_frequency", "modelspec.trigger_phrase"
_PHRASES = (PHRASE, "ss_trigger_words", "trigger_words", "trigger_word", "instance_prompt")
_MOST_TAGS = 5


def parse_object(text: str) -> dict[str, Any]:
    """Parse a JSON object. Any other text gives an empty one."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return values if isinstance(values, dict) else {}


def count_tags(*texts: str) -> Counter[str]:
    """Add up kohya's counts of the captions' words, which it keeps for each folder of pictures."""
    counts: Counter[str] = Counter()
    for tags in (tags for text in texts for tags in parse_object(text).values() if isinstance(tags, dict)):
        counts.update({tag: count for tag, count in tags.items() if isinstance(count, int | float)})
    return counts


def list_trigger_words(header: Mapping[str, str]) -> list[str]:
    """List those that the header states, or else the tags that nearly every caption had."""
    if stated := next(filter(None, map(header.get, _PHRASES)), None):
        words = [word.strip(" []\"'") for word in stated.split(",")]
    else:
        tags = count_tags(header.get(TAGS, "")).most_common(_MOST_TAGS)
        words = [tag.strip() for tag, count in tags if count >= 0.9 * tags[0][1]]
    return list(dict.fromkeys(filter(None, words)))


def join_trigger_words(headers: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Give the entries by which a mix has the trigger words of all its inputs."""
    words = dict.fromkeys(word for header in headers for word in list_trigger_words(header))
    tags = count_tags(*(header.get(TAGS, "") for header in headers))
    entries = {PHRASE: ", ".join(words), TAGS: json.dumps({"dataset": tags}) if tags else ""}
    return {key: text for key, text in entries.items() if text}


def find_training_base(header: Mapping[str, str]) -> str | None:
    file = re.split(r"[/\\]", header.get("ss_sd_model_name", ""))[-1]
    names = (file, header.get("ss_base_model_version"), header.get("modelspec.architecture"))
    return next((name for name in names if name and name != "None"), None)


def find_training_steps(header: Mapping[str, str]) -> int | None:
    reached = parse_object(header.get("training_info", "")).get("step")
    stated = (header.get("ss_steps"), reached, header.get("ss_max_train_steps"))
    return next((int(steps) for steps in map(as_number, stated) if steps), None)
