"""A model in transformers or in llama.cpp, as something that answers prompts and scores answers."""

import contextlib
import copy
import functools
import inspect
import json
import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.execution.threads import map_with_progress, track_progress
from adapterctl.integrations.trial.cases import Case, Inputs
from adapterctl.integrations.wrappers import unwrap
from adapterctl.plan.tokenizer import list_ids

_BATCH_VALUES = 1 << 25
"""The most logits that one pass returns."""
_WORTH_SHARING = 4
_SIGNATURE = re.compile("_|transformers_version")
_BATCH_TOKENS = 1 << 13
"""The most tokens that the answers of one batch keep keys and values for."""


class Answer(NamedTuple):
    tokens: list[int]
    has_ended: bool


class Runner:
    """A model in memory. Prompts of plain text run in batches."""

    def __init__(self, model: torch.nn.Module, label: str) -> None:
        self.model, self.label = model, label
        self.ends = list_ids(model.generation_config.eos_token_id) if model.can_generate() else []
        settings = model.generation_config.to_dict() if model.can_generate() else {}
        self.settings = {key: value for key, value in settings.items() if not _SIGNATURE.match(key)}
        self._is_causal = model.can_generate() and not model.config.is_encoder_decoder
        parameters = inspect.signature(unwrap(model, keep_peft=False).forward).parameters
        self._can_skip_logits = "logits_to_keep" in parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"

    def answer(self, cases: Sequence[Case]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for places, inputs in self._batch(
            [case.prompt for case in cases], _BATCH_TOKENS, [c.limit for c in cases]
        ):
            limit = max(cases[place].limit for place in places)
            for place, tokens in zip(places, self._generate(inputs, limit).tolist(), strict=True):
                tokens = tokens[: cases[place].limit]
                end = next((at + 1 for at, token in enumerate(tokens) if token in self.ends), None)
                answers[place] = Answer(tokens[:end], end is not None)
        return [answers[place] for place in range(len(cases))]

    def _generate(self, inputs: Inputs, limit: int) -> torch.Tensor:
        generate = self.model.generate
        if "input_ids" not in inputs:  # Whisper's own hides the tokens that it starts with.
            generate = functools.partial(
                transformers.GenerationMixin.generate, unwrap(self.model, keep_peft=False)
            )
        sequences = generate(**inputs, max_new_tokens=limit, do_sample=False, num_beams=1)
        return sequences[:, inputs["input_ids"].shape[1] if self._is_causal else 1 :].cpu()

    def map_outputs(
        self, read: Callable[[int, torch.Tensor], Any], inputs: Sequence[Inputs], tails: Sequence[int] = ()
    ) -> list[Any]:
        """Call `read` with the place of each input, and its outputs as [positions, values].

        With `tails`, only so many of the last positions of each are sure to be there.
        """
        room = _BATCH_VALUES // getattr(self.model.config.get_text_config(), "vocab_size", 1)
        start, results = self._run_shared_start(inputs, tails), {}
        skipped = start.logits.shape[1] if start else 0
        for places, batch in self._batch(inputs, room):
            settings: dict[str, Any] = {"use_cache": bool(start)} if self._is_causal else {}
            first = skipped
            if start:
                cache = settings[self._cache_name] = copy.deepcopy(start[self._cache_name])
                cache.batch_repeat_interleave(len(places))
                batch["input_ids"] = batch["input_ids"][:, skipped:]
            if tails and self._is_text(batch) and self._can_skip_logits:
                first = min(inputs[place]["input_ids"].shape[1] - tails[place] for place in places)
                settings["logits_to_keep"] = batch["attention_mask"].shape[1] - first
            output = self.model(**batch, **settings)
            for row, place in enumerate(places):
                values = self._select_values(output, row, inputs[place], first)
                values = torch.cat([start.logits[0], values]) if start and not tails else values
                results[place] = read(place, values.float().cpu())
        return [results[place] for place in range(len(inputs))]

    def _run_shared_start(self, inputs: Sequence[Inputs], tails: Sequence[int]) -> Any:
        """Run once the tokens that all inputs start with, such as a system prompt."""
        if (
            len(inputs) < 2
            or not all(map(self._is_text, inputs))
            or hasattr(self.model.config, "vision_config")
        ):
            return None
        texts = [one["input_ids"][0, : -(tails[place] if tails else 1)] for place, one in enumerate(inputs)]
        length = min(map(len, texts))
        is_shared = torch.stack([text[:length] for text in texts]).eq(texts[0][:length]).all(0)
        if (length := int(is_shared.cumprod(0).sum())) < _WORTH_SHARING:
            return None
        output = self.model(input_ids=texts[0][None, :length].to(self.model.device), use_cache=True)
        # Not every recurrent layer can go on from its state with several tokens at once.
        layers = getattr(output.get(self._cache_name), "layers", [None])
        return output if all(type(layer) is transformers.DynamicLayer for layer in layers) else None

    def _select_values(self, output: Any, row: int, inputs: Inputs, first: int) -> torch.Tensor:
        if getattr(output, "start_logits", None) is not None:
            return torch.cat([output.start_logits, output.end_logits])
        if getattr(output, "logits", None) is None:
            states = output[0][row]
            return torch.nn.functional.normalize(states.reshape(-1, states.shape[-1]), dim=1)
        logits, tokens = output.logits[row].reshape(-1, output.logits.shape[-1]), inputs.get("input_ids")
        if self._is_text(inputs):
            return logits[: inputs["input_ids"].shape[1] - first]
        picture = getattr(self.model.config, "image_token_id", None)
        if picture is not None and tokens is not None and tokens.numel() == len(logits):
            return logits[tokens.flatten() != picture]
        return logits

    def score_references(self, cases: Sequence[Case]) -> list[float]:
        """Give the log-probability of each token of the reference answers."""
        scored = [(case.reference, case.targets) for case in cases if case.reference and case.targets]

        def read(place: int, logits: torch.Tensor) -> list[float]:
            targets = torch.tensor(scored[place][1])
            losses = torch.nn.functional.cross_entropy(logits[-len(targets) :], targets, reduction="none")
            return list((-losses).tolist())

        inputs, tails = [inputs for inputs, _ in scored], [len(targets) for _, targets in scored]
        return [score for scores in self.map_outputs(read, inputs, tails) for score in scores]

    def _is_text(self, inputs: Inputs) -> bool:
        return self._is_causal and inputs.keys() == {"input_ids", "attention_mask"}

    def _batch(
        self, inputs: Sequence[Inputs], room: int, growth: Sequence[int] = ()
    ) -> Iterator[tuple[list[int], Inputs]]:
        """Group inputs of like length. Those that are to grow are padded on the left."""
        groups = [[place] for place in range(len(inputs))]
        if all(map(self._is_text, inputs)):
            sizes = [
                one["input_ids"].shape[1] + (growth[place] if growth else 0)
                for place, one in enumerate(inputs)
            ]
            groups = []
            for place in sorted(range(len(inputs)), key=sizes.__getitem__, reverse=True):
                if not groups or (len(groups[-1]) + 1) * sizes[groups[-1][0]] > room:
                    groups.append([])
                groups[-1].append(place)
        size = self.model.get_memory_footprint()
        with track_progress(f"running {self.label}", size * len(groups)) as progress:
            for places in groups:
                batch = inputs[places[0]]
                if len(places) > 1:
                    side = "left" if growth else "right"
                    rows = {name: [inputs[place][name][0] for place in places] for name in batch}
                    batch = {
                        n: torch.nn.utils.rnn.pad_sequence(r, True, padding_side=side)
                        for n, r in rows.items()
                    }
                yield places, self._move(batch)
                progress.advance(size)

    def _move(self, inputs: Inputs) -> Inputs:
        return {
            name: value.to(self.model.device, self.model.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }


class LlamaServer:
    """A GGUF file in llama.cpp's own server, which takes the same tokens as the other models."""

    def __init__(self, port: int, key: str, label: str) -> None:
        self.label = label
        self._address, self._headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {key}"}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with self._opener.open(urllib.request.Request(self._address + path, data, self._headers)) as reply:
            return json.loads(reply.read().decode(errors="replace"))

    def _complete(self, tokens: Sequence[int], count: int, **settings: Any) -> Any:
        body = {"prompt": list(tokens), "n_predict": count, "temperature": 0, **settings}
        try:
            return self.request("/completion", body)
        except urllib.error.HTTPError as error:
            if b"Failed to parse input" not in error.read():
                raise
            return {"tokens": [], "stop_type": None}  # The server withholds text that is not UTF-8.

    def answer(self, cases: Sequence[Case]) -> list[Answer]:
        prompts = [(case.prompt["input_ids"][0].tolist(), case.limit) for case in cases]
        replies = self._map(lambda prompt: self._complete(*prompt, return_tokens=True), prompts)
        return [Answer(reply["tokens"], reply["stop_type"] == "eos") for reply in replies]

    def predict(
        self, texts: Sequence[tuple[list[int], Sequence[int]]], rivals: int
    ) -> list[list[dict[int, float]]]:
        """Give the log-probabilities of each token of each answer, and of its likeliest rivals."""

        def follow(text: tuple[list[int], Sequence[int]]) -> list[dict[int, float]]:
            prompt, answer = text
            return [self._force([*prompt, *answer[:at]], token, rivals) for at, token in enumerate(answer)]

        return self._map(follow, texts)

    def _force(self, tokens: list[int], following: int, rivals: int) -> dict[int, float]:
        """The server scores only what it writes, and reports the probabilities from before the bias."""
        reply = self._complete(tokens, 1, n_probs=rivals, logit_bias=[[following, 1e4]])
        steps = reply.get("completion_probabilities") or ()
        return {one["id"]: one["logprob"] for step in steps for one in (*step["top_logprobs"], step)}

    def score_references(self, cases: Sequence[Case]) -> list[float]:
        """As `Runner` does, but NaN for a part of a character, for which the server reports nothing."""
        wholes = [
            (c.reference["input_ids"][0].tolist(), c.targets) for c in cases if c.reference and c.targets
        ]
        texts = [(whole[: len(whole) + 1 - len(targets)], targets) for whole, targets in wholes]
        return [
            step.get(token, math.nan)
            for steps, (_, targets) in zip(self.predict(texts, 1), texts, strict=True)
            for step, token in zip(steps, targets, strict=True)
        ]

    def _map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return map_with_progress(f"running {self.label}", work, items, [1] * len(items), 1)


def find_llama_server() -> str:
    if program := shutil.which("llama-server"):
        return program
    raise UnsupportedError(
        "llama.cpp runs a GGUF file, and llama-server is not on the PATH",
        code=Code.MISSING_EXTRA,
        hint="Install llama.cpp, as in `conda install -c conda-forge llama.cpp`, or leave out --run.",
    )


@contextlib.contextmanager
def start_llama_server(path: str, context: int, device: str) -> Iterator[LlamaServer]:
    """Start a server that only this process can ask, and stop it afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, key = probe.getsockname()[1], secrets.token_hex()
    command = [find_llama_server(), "-m", path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", str(context), "-np", "1", "-ngl", "0" if device == "cpu" else "999"]
    # Its own variables could name another model, a LoRA or a public address.
    settings = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    server = LlamaServer(port, key, path)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=settings | {"LLAMA_API_KEY": key}) as process,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    server.request("/health")
                    break
                time.sleep(0.05)
            yield server
        except OSError as error:
            log.seek(0)
            said = [line.strip() for line in log if re.search("error|fail", line, re.IGNORECASE)]
            message = f"llama.cpp cannot run {path}"
            raise InputError(message, code=Code.CANNOT_RUN, details=said[:3] or [str(error)]) from error
        finally:
            process.kill()
