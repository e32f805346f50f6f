"""What vLLM computes."""

import itertools

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

_engines, _numbers = [], itertools.count(1)


def start(model, **settings):
    small = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    plain = {"skip_tokenizer_init": True, "enforce_eager": True, "enable_prefix_caching": False}
    _engines.append(LLM(model, **{**small, **plain, "dtype": "float32", **settings}))


def _load(adapter):
    """An adapter that fails while a request runs would end the engine, so it is loaded first."""
    if adapter is None:
        return None
    request = LoRARequest(adapter, next(_numbers), adapter)
    _engines[-1].llm_engine.add_lora(request)
    return request


def load(adapter):
    _load(adapter)


def log_probabilities(tokens, adapter=None):
    """Of each token but the first, given those before it."""
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    prompt = {"prompt_token_ids": tokens}
    (output,) = _engines[-1].generate(prompt, sampling, lora_request=_load(adapter), use_tqdm=False)
    return [found[token].logprob for token, found in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]


def classify(tokens, adapter=None):
    prompt = {"prompt_token_ids": tokens}
    (output,) = _engines[-1].classify(prompt, lora_request=_load(adapter), use_tqdm=False)
    return output.outputs.probs
