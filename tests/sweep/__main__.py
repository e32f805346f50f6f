"""`make sweep`: every model type of the installed transformers, in every way. Arguments name some types."""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import transformers as tf

from tests.sweep.judging import FAULTS, WAYS, judge
from tests.sweep.tiny import class_name_of

warnings.simplefilter("ignore")
tf.logging.set_verbosity(tf.logging.CRITICAL)
tf.logging.disable_progress_bar()

ways = [word for word in sys.argv[1:] if word in WAYS] or WAYS
model_types = [word for word in sys.argv[1:] if word not in WAYS] or filter(
    class_name_of, tf.CONFIG_MAPPING.keys()
)
tally, judged = Counter(), set()
for model_type in model_types:
    with tempfile.TemporaryDirectory() as folder:
        verdicts = judge(model_type, Path(folder), ways)
    for way, (outcome, cause) in verdicts.items():
        tally[way, outcome] += 1
        if outcome in ("right", *FAULTS):
            judged.add(model_type)
        if cause:
            print(f"{model_type} {way}: {outcome}: {cause.replace(folder, '')}", flush=True)

outcomes = ("right", *FAULTS, "not built or reloaded")
print(f"\n{len(judged)} model types judged, with transformers {tf.__version__}\n")
print("| Way |", " | ".join(outcomes), "|")
for way in ways:
    print(f"| {way} |", " | ".join(str(tally[way, outcome]) for outcome in outcomes), "|")
sys.exit(any(tally[way, fault] for way in ways for fault in FAULTS))
