"""Every code that an error or a finding can carry. Scripts rely on them, so none is ever renamed."""

from __future__ import annotations

from enum import StrEnum
from typing import Literal

Severity = Literal["error", "warning", "note"]


class Code(StrEnum):
    """Each has its value, its meaning, and its severity unless that is an error.

    docs/codes.md is made from this class, with the comments as its headings.
    """

    meaning: str
    severity: Severity

    def __new__(cls, value: str, meaning: str = "", severity: Severity = "error") -> Code:
        code = str.__new__(cls, value)
        code._value_, code.meaning, code.severity = value, meaning, severity
        return code

    # The command and its run
    FAILED = "failed", "The command could not do its work."
    USAGE = "usage", "The arguments make no sense, whatever the files hold."
    UNSUPPORTED = "unsupported", "The input may be sound, but a right result could not be guaranteed."
    INTERNAL = "internal", "adapterctl has a bug. `ADAPTERCTL_DEBUG=1` shows where."
    INTERRUPTED = "interrupted", "SIGINT or SIGTERM stopped the command."
    OUT_OF_MEMORY = "out-of-memory", "The machine ran out of memory."
    MISSING_EXTRA = "missing-extra", "The job needs an optional package that is not installed."
    NO_DEVICE = "no-device", "The GPU that `--device` names is not there."
    UNUSED_PATTERN = "unused-pattern", "A glob, a prefix or a rule matches no tensor."
    BAD_PATTERN = "bad-pattern", "A regular expression is not valid."
    BAD_RULE = "bad-rule", "A renaming rule, or its file, is not valid."
    CANNOT_JOIN = "cannot-join", "The launcher's processes did not all run this command."
    RANK_LOST = "rank-lost", "One of the launcher's processes was killed or cannot be reached."
    RANKS_DISAGREE = "ranks-disagree", "The launcher's processes read different inputs."

    # Reading files
    BAD_INPUT = "bad-input", "An input is damaged, or does not fit another."
    NOT_FOUND = "not-found", "A path or a Hub id does not exist."
    UNREADABLE = "unreadable", "The system cannot read a file."
    INPUT_CHANGED = "input-changed", "A file changed while it was being read."
    LIMIT = "limit", "An input is past one of the stated limits."
    TRUNCATED = "truncated", "A file is empty or ends too early."
    BLANK_WEIGHTS = "blank-weights", "Many weights in a row are zeros, as an unfinished download leaves."
    LFS_POINTER = "lfs-pointer", "A file is a Git LFS pointer, not the file itself."
    MISNAMED_FILE = "misnamed-file", "A file has one ending too many, so no loader finds it."
    BAD_FORMAT = "bad-format", "A file is not in a format that is read."
    BAD_HEADER = "bad-header", "A file's header is damaged."
    BAD_CHECKSUM = "bad-checksum", "A torch file's data does not match its checksum."
    BAD_PICKLE = "bad-pickle", "A torch file is damaged, or holds no state dict."
    BAD_ENCODING = "bad-encoding", "A text file is not UTF-8 or UTF-16."
    BAD_JSON = "bad-json", "A file is not valid JSON."
    BAD_CONFIG = "bad-config", "A config has a value that cannot be used."
    BAD_INDEX = "bad-index", "An index does not match its shards."
    BAD_SHARDS = "bad-shards", "The shards are damaged, or come from different saves."
    MISSING_SHARD = "missing-shard", "A shard or its index is missing."
    NO_WEIGHTS = "no-weights", "A folder holds no weight file."
    NO_CONFIG = "no-config", "A model has no config.json, and the job needs one."
    NO_TOKENIZER = "no-tokenizer", "A folder holds no tokenizer, and the job needs one."
    AMBIGUOUS = "ambiguous", "A folder holds several candidates, so you must name one."
    NOT_A_RUN = "not-a-run", "`--checkpoint` or `--last` was given, and no input has enough checkpoints."
    NO_BEST_CHECKPOINT = "no-best-checkpoint", "The run's best checkpoint is not known, or has been deleted."
    BAD_RECEIPT = "bad-receipt", "A receipt is damaged or of a newer version. It stops `merge`.", "warning"
    UNSUPPORTED_LAYOUT = (
        "unsupported-layout",
        "The shards were saved in a way that cannot be put together offline.",
    )
    UNSUPPORTED_DTYPE = "unsupported-dtype", "A tensor has a type that this job cannot handle."
    BUCKET_DENIED = "bucket-denied", "The credentials for a bucket are missing, wrong or lack a permission."
    BUCKET_UNREACHABLE = "bucket-unreachable", "A bucket's server cannot be reached, or keeps failing."
    HUB_GATED = "hub-gated", "A Hub model needs you to accept its terms and log in."
    HUB_REVISION = "hub-revision", "A Hub model has no such revision."
    HUB_UNREACHABLE = "hub-unreachable", "The Hub cannot be reached, and the cache lacks what is needed."

    # Writing the output
    CANNOT_WRITE = "cannot-write", "The system cannot write the output."
    DISK_FULL = "disk-full", "The output's disk has too little room."
    OUTPUT_EXISTS = "output-exists", "The output exists already, and `--force` was not given."
    OUTPUT_PROTECTED = (
        "output-protected",
        "`--force` would delete what it may not, or replace a link's target.",
    )
    OUTPUT_IS_INPUT = "output-is-input", "The output is an input, contains one, or would hide one."
    OUTPUT_BUSY = "output-busy", "Another run is writing the same output."
    UNSAFE_NAME = "unsafe-name", "A name from an input would lead out of the output folder."
    OVERFLOW = "overflow", "A value is too large for the output's type."
    NO_CHANGE = "no-change", "The result would equal the input."

    # An adapter by itself
    NOT_AN_ADAPTER = "not-an-adapter", "The input is a plain model."
    WRAPPED_MODEL = "wrapped-model", "The input is a whole model with an adapter inside it."
    ADAPTER_NAME = "adapter-name", "`--adapter-name` is needed, or names no adapter in the input."
    NO_TENSORS = "no-tensors", "The file holds no tensors, as when ZeRO-3 saves without gathering."
    EMPTY_TENSOR = "empty-tensor", "Tensors are empty, as when ZeRO-3 saves without gathering."
    FLATTENED_TENSOR = "flattened-tensor", "Tensors are flat, as the pieces of one FSDP process are."
    MISMATCHED_FACTORS = "mismatched-factors", "The tensors of a module do not fit together."
    UNPAIRED_TENSOR = "unpaired-tensor", "A factor lacks its partner."
    UNKNOWN_TENSOR = "unknown-tensor", "A tensor is of no known kind."
    UNKNOWN_LAYOUT = "unknown-layout", "An adapter's low-rank pairs are named or packed in an unknown way."
    COLLISION = "collision", "Two keys mean the same tensor."
    NOT_FLOATING_POINT = "not-floating-point", "Factors are stored as integers."
    NOT_FINITE = "not-finite", "Tensors hold NaN or infinite values."
    ZERO_UPDATE = "zero-update", "Every update is zero, so the adapter changes nothing."
    ZERO_MODULES = "zero-modules", "The update of some modules is zero.", "warning"
    ZERO_ALPHA = "zero-alpha", "The alpha is 0, as some trainers export it. `--alpha` supplies it."
    NO_ALPHA = "no-alpha", "Nothing states the alpha. `--alpha` or `--config` supplies it."
    NEEDS_CONFIG = "needs-config", "Some modules cannot be read without the run's config."
    CONFIG_MISMATCH = "config-mismatch", "The config disagrees with the tensors."
    UNKNOWN_FIELD = "unknown-field", "The config sets a field whose effect is not known."
    UNKNOWN_METHOD = "unknown-method", "peft has no method of the config's `peft_type`."
    WRAPPED_KEYS = "wrapped-keys", "Keys are not spelled as peft saves them, so peft would skip them."
    GROUPED_EXPERTS = "grouped-experts", "Expert factors are in Unsloth's order, which peft would misread."
    UNTARGETED_MODULES = "untargeted-modules", "`target_modules` leaves out some of the file's modules."
    MISSING_HEAD = "missing-head", "`modules_to_save` promises a module that the file lacks."
    TRAINED_TENSORS_LOST = "trained-tensors-lost", "The run trained tensors that the file lacks."
    RESIDUAL_BASE = (
        "residual-base",
        "The adapter is right only on the base that its initialisation left.",
        "warning",
    )
    UNREAD_WEIGHTS = "unread-weights", "A file of tensors beside the adapter is neither applied nor known."
    MAYBE_MERGED = "maybe-merged", "A loralib checkpoint may hold its update already."
    SPECIAL_SCALE = "special-scale", "rsLoRA or an alpha pattern is set, which some loaders ignore.", "note"
    PROMPT_METHOD = "prompt-method", "The input is a learned prompt, which no weights can express.", "note"
    NOT_MERGEABLE = "not-mergeable", "The adapter's method cannot be folded into weights.", "note"
    NO_FORMULA = "no-formula", "Only `merge --engine model` can merge the adapter's method.", "note"

    # An adapter and its base
    NO_BASE = "no-base", "The job needs a base, and nothing names one."
    WRONG_BASE = "wrong-base", "The base is not of the architecture that the input is for."
    UNMATCHED = "unmatched", "Some modules or tensors are not in the base."
    SHAPE_MISMATCH = "shape-mismatch", "Some modules or tensors have another shape in the base."
    AMBIGUOUS_BINDING = "ambiguous-binding", "The adapter's names fit the base in more than one way."
    WRONG_FAMILY = "wrong-family", "The adapter is for another family of diffusion models."
    MISSING_COMPONENT = "missing-component", "The adapter has a part for a component that the base lacks."
    WRONG_NAMES = "wrong-names", "The adapter fits, but under names that its loader would skip."
    OLD_ORIENTATION = "old-orientation", "Expert factors lie as peft wrote them before 0.19.1."
    AMBIGUOUS_ORIENTATION = "ambiguous-orientation", "Expert factors fit either way round. A note in `check`."
    MIXED_LAYERS = "mixed-layers", "A square weight may be a Linear's or a Conv1D's. A note in `check`."
    MISSING_BIAS = "missing-bias", "The base has no bias to add a `lora_bias` to. A note in `check`."
    VOCABULARY_MISMATCH = "vocabulary-mismatch", "The tokenizer, the embedding and the head differ in size."
    QUANTIZED_BASE = "quantized-base", "The base is quantized in a way that is not decoded."
    BAD_QUANTIZATION = "bad-quantization", "The base's quantized tensors are damaged."
    ALREADY_MERGED = (
        "already-merged",
        "The weights hold the update already.",
    )
    MISSING_STAGE = "missing-stage", "The base lacks an adapter that was in the model that training used."
    TOKEN_CLASH = "token-clash", "Two tokenizers give one id to different tokens, or one token two ids."
    CONFIG_DIFFERS = "config-differs", "Training used a config or a side file that the output would lack."
    CONFLICTING_TENSORS = "conflicting-tensors", "Several adapters save different values for one tensor."
    MISSING_MODULES = "missing-modules", "`target_modules` selects layers that the file lacks."
    EMBEDDING_REPLACED = (
        "embedding-replaced",
        "A frozen table differs from the base's. It stops a merge.",
        "warning",
    )
    UNTRAINED_END = (
        "untrained-end",
        "The chat template ends with a token whose row was never trained.",
        "warning",
    )
    EMBEDDING_SCALE = "embedding-scale", "peft 0.17 and older scaled this update differently."
    BYPASSED_MODULES = (
        "bypassed-modules",
        "The model never calls some adapted layers. It stops `merge`.",
        "warning",
    )
    UPDATE_LOST = "update-lost", "Rounding loses more than 2% of the update."
    UPDATE_TOO_LARGE = "update-too-large", "An update is 50 or more times as large as its weight.", "warning"
    NOT_WEIGHTED = "not-weighted", "A weight cannot reach a tensor that is saved whole."
    NOT_REVERSIBLE = "not-reversible", "The opposite weight would not bring back the values before the merge."
    MERGE_UNDONE = "merge-undone", "An adapter would overwrite what an earlier merge changed."
    WRAPPED_BASE = "wrapped-base", "`merge` refuses a base with LoRAs of its own on these modules.", "note"
    UNKNOWN_FAMILY = (
        "unknown-family",
        "The job needs knowledge of a model family that is not at hand.",
        "note",
    )

    # A merged model, in `check --merged`
    UPDATE_ABSENT = "update-absent", "The update is missing from some weights."
    UPDATE_TWICE = "update-twice", "The update was added twice."
    UPDATE_SCALED = "update-scaled", "The update is there at another scale."
    UPDATE_ALTERED = "update-altered", "The update is there, along with other changes."
    UPDATE_UNDECIDED = "update-undecided", "The update is zero, or too small to tell from rounding.", "note"
    SAVED_TENSOR_ABSENT = "saved-tensor-absent", "A tensor that the adapter saves whole has other values."
    UNTOUCHED_CHANGED = "untouched-changed", "A tensor that no adapter touches differs from the base's."
    TENSOR_LOST = "tensor-lost", "A tensor of the base is gone."
    TENSOR_ADDED = "tensor-added", "The model holds a tensor that the merge would not write."
    HEAD_DROPPED = "head-dropped", "A head or a buffer that the class may not build is gone.", "note"
    NOT_UNLOADED = "not-unloaded", "The model was saved with peft's layers still in it."
    STALE_CONFIG = "stale-config", "config.json is not the one that these tensors need."
    WRONG_TOKENIZER = "wrong-tokenizer", "The adapter's added tokens, end token or chat template are gone."
    STALE_TOKEN_ID = "stale-token-id", "The end id is not the tokenizer's. A warning for the other ids."
    SIDE_FILE_LOST = "side-file-lost", "A file that a loader reads is gone."
    SIDE_FILE_CHANGED = "side-file-changed", "A file that a loader reads is not the one that the merge wrote."

    EFFECT_LOST = "effect-lost", "With `--run`, much of what was learned is missing. A warning for a little."
    NO_EFFECT = "no-effect", "With `--run`, the adapters change no output on these prompts.", "warning"
    NEVER_ENDS = "never-ends", "With `--run`, a chat model's answers do not end."
    LOSS_TOO_HIGH = "loss-too-high", "With `--run`, the loss on the reference answers is above `--max-loss`."
    STOPS_ELSEWHERE = "stops-elsewhere", "With `--run`, an answer ends at another token.", "warning"
    CANNOT_RUN = "cannot-run", "With `--run`, a model fails on the prompts, or gives no logits to compare."

    # A runtime, in `check --for`
    NOT_A_PEFT_FOLDER = "not-a-peft-folder", "The runtime reads only a PEFT folder."
    COMPANION_IGNORED = "companion-ignored", "The runtime does not read the weights beside the adapter."
    RUNTIME_REFUSES = "runtime-refuses", "The runtime would stop with an error."
    RUNTIME_IGNORES = (
        "runtime-ignores",
        "The runtime would skip something. A warning if that may be harmless.",
    )
    RANK_TOO_HIGH = "rank-too-high", "The rank is above what the runtime takes."
    WHOLE_TENSORS = "whole-tensors", "The runtime refuses tensors that are saved whole."
    SCALE_IGNORED = "scale-ignored", "The runtime would apply the update at another scale."
    NEEDS_FLAG = "needs-flag", "The runtime needs a flag. A note if it would say so itself.", "warning"

    # Converting, combining and splitting
    LOSSY_CONVERSION = "lossy-conversion", "The target dialect cannot express all that the input holds."
    UNSUPPORTED_ARCHITECTURE = "unsupported-architecture", "The format's layout is not known for this model."
    HEADER_SETTING = "header-setting", "A header entry that is to be edited is one that loaders compute with."
    ACTIVE_FIELD = "active-field", "The config uses a field that the older peft lacks."
    NO_EXPERTS = "no-experts", "`--experts` was given for an adapter with no update of experts."
    DIFFERENT_NAMING = "different-naming", "The adapters name the same layers differently."
    NOT_ADDITIVE = "not-additive", "The updates depend on the base, so they have no sum without it."
    NOT_LOW_RANK = "not-low-rank", "The sum has no small exact form, so it needs `--rank` or `--keep`."
    NO_TOWER = "no-tower", "No tower was found in the model."
    NO_LANGUAGE_MODEL = "no-language-model", "The input holds nothing but a tower."
    NO_COMPANION = "no-companion", "There is no companion file to join to the adapter."
    NOT_A_PREFIX = "not-a-prefix", "The input holds no learned prefix."
    BAD_PREFIX = "bad-prefix", "The tensors of a prefix do not fit together."

    RULES_CHANGE_MEANING = (
        "rules-change-meaning",
        "The new keys are read in another way than the old.",
        "warning",
    )
    INPUTS_DIFFER = "inputs-differ", "The inputs of `combine` state different bases or settings."
    INEXACT_MEAN = "inexact-mean", "The mean of these updates is not the mean of their effects."
    KERNELS_UNKNOWN = "kernels-unknown", "The input does not show which layers are convolutions."
    TENSORS_LEFT_OUT = "tensors-left-out", "The extracted adapter lacks some trained tensors.", "warning"
    LOOSE_TENSORS = "loose-tensors", "peft loads some tensors, and would not save them again.", "warning"
    BASE_DIFFERS = "base-differs", "The base is not quite the one that training used."
    ADAPTER_AND_MODEL = "adapter-and-model", "`diff` was given an adapter and a model.", "warning"

    # What a command assumed or decided
    INPUT_CHOSEN = "input-chosen", "A base, a config or an adapter was taken that no flag named.", "note"
    ALPHA_ASSUMED = "alpha-assumed", "The input states no alpha, so its loader's default is used.", "note"
    FAMILY_ASSUMED = "family-assumed", "The input does not show which model it is for.", "note"
    BASE_ASSUMED_FROZEN = "base-assumed-frozen", "Nothing shows whether training changed the base.", "note"
    DECODED = "decoded", "Something was dropped or assumed in reading a quantized base.", "note"
    QUANTIZED = "quantized", "Says which weights of the output are quantized, or no longer are.", "note"
    ENGINE_CHOSEN = "engine-chosen", "peft merges a method that the streaming engine lacks.", "note"
    RESUMED = "resumed", "The command went on from where an interrupted run had stopped.", "note"
    FROM_RECEIPT = "from-receipt", "`check --merged` took the merge's settings from its receipt.", "note"
    PARTIAL_CACHE = "partial-cache", "The Hub was not reached, and the cache may lack files.", "warning"
    MASTER_WEIGHTS = "master-weights", "The values are the optimizer's own, wider copies.", "note"
    NAMES_MOVED = "names-moved", "Names were matched after a change of their prefix or spelling.", "note"
    OTHER_SPELLING = (
        "other-spelling",
        "Some updates are stored in the one form that their loader reads.",
        "note",
    )
    OTHER_DTYPE = "other-dtype", "Tensors of different types are compared by value.", "note"
    LOADERS_DIFFER = "loaders-differ", "Not every loader of the dialect reads all of the output.", "note"
    SCALE_FOLDED = "scale-folded", "A scale was multiplied into the factors.", "note"
    PADDED = "padded", "Zeros were added, because a loader needs them.", "note"
    KIND_CHANGED = "kind-changed", "The output is of another method than the input.", "note"
    KEPT_AS_IS = "kept-as-is", "Some tensors pass through unchanged.", "note"
    AVERAGED_WHOLE = "averaged-whole", "The mean covers tensors that are saved whole.", "note"
    FROZEN_DROPPED = "frozen-dropped", "Tensors that equal the base's were left out.", "note"
    CONFIG_UPDATED = "config-updated", "The output's config was changed to describe its tensors.", "note"
    TOKENIZER_UPDATED = "tokenizer-updated", "The output takes tokens or a template from training.", "note"
    VOCABULARY_RESIZED = (
        "vocabulary-resized",
        "The embedding has another number of rows than the base's.",
        "note",
    )
    UNTIED = "untied", "The embedding and the head now differ, so both are written.", "note"
    TIE_FLAG_KEPT = (
        "tie-flag-kept",
        "The config still states a tie that the weights no longer have.",
        "warning",
    )
    LOCAL_PATH = "local-path", "A local path was left out of the output, or kept for its loader.", "note"
    UNKNOWN_FILES = "unknown-files", "Files were copied because the model's loader may read them.", "note"
    LICENCES_DIFFER = (
        "licences-differ",
        "The inputs have different licences, so the output states all.",
        "note",
    )
    HEAD_COPIED = "head-copied", "The base's own head is copied, and the new class may not use it.", "note"
    VALUES_UNREAD = "values-unread", "The values are remote, so only `--stats` reads them.", "note"
    NOT_CHECKED = "not-checked", "Something could not be checked. A note for a lone file.", "warning"
    NOISY_RUN = "noisy-run", "With `--run`, the models had to compute in a 16-bit type.", "note"

    # Models in memory
    REMOTE_CODE = "remote-code", "The model runs its own code, which needs `--trust-remote-code`."
    CANNOT_LOAD = "cannot-load", "transformers cannot build or load the model."
    CANNOT_GENERATE = "cannot-generate", "The model cannot write text."
    PEFT_REFUSED = "peft-refused", "peft cannot apply or merge the adapter."
    UNSUPPORTED_METHOD = "unsupported-method", "This function does not serve the adapter's method."
    UNSUPPORTED_SHARDING = "unsupported-sharding", "The model is sharded by FSDP or by tensor parallelism."
    ADAPTER_MERGED = "adapter-merged", "An adapter is merged into the live model, so its base has changed."
    UNEXPECTED_MODEL = "unexpected-model", "The accelerator has prepared a model that the hooks do not know."
    UNSAVED_PARAMETERS = "unsaved-parameters", "The checkpoint would lack some trainable parameters."
