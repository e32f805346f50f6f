"""`check --merged --run` passes right merges, and catches each kind of wrong one by its outputs alone."""

import json

import pytest
import torch
import transformers as tf

import adapterctl
from adapterctl.integrations import trial
from tests.support import multimodal
from tests.support.live_models import save_base, tokenizer
from tests.support.models import load, lora, tiny_model, trained

PROMPTS = ["a b c d", "e f g"]


@pytest.fixture
def check(tmp_path):
    """Checks the folder `adapter` against a merged one, both in `tmp_path`."""
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))

    def call(merged="merged", weight=1, **options):
        options = {"base": tmp_path / "base", "prompts": tmp_path / "prompts.txt", **options}
        return adapterctl.check((tmp_path / "adapter", weight), merged=tmp_path / merged, run=True, **options)

    return call


def save_adapter(tmp_path, model=None, size=0.05, **settings):
    live = trained(save_base(tmp_path / "base", model), lora(**settings), size=size)
    live.save_pretrained(tmp_path / "adapter")
    return live


def merge(tmp_path, weight=1, **options):
    options = {"base": tmp_path / "base", "output": tmp_path / "merged", **options}
    return adapterctl.merge((tmp_path / "adapter", weight), **options)


def find_loss(report):
    (finding,) = (finding for finding in report.findings if finding.code == "effect-lost")
    assert finding.severity == "error" and not report.ok
    return finding


def assert_passes(report):
    assert report.findings == [] and report.run.kl < 1e-6 * report.run.base_kl and report.run.top1 == 1


def test_the_figures_are_those_of_the_three_models(check, tmp_path):
    live = save_adapter(tmp_path, task_type="CAUSAL_LM")
    merge(tmp_path, 0.5)
    encoded = (tokenizer()(text, return_tensors="pt").input_ids for text in PROMPTS)
    texts = [live.generate(input_ids=ids, max_new_tokens=24, do_sample=False)[:, :-1] for ids in encoded]
    with torch.no_grad():
        right, merged, base = (
            torch.cat([model(text).logits[0] for text in texts]).double().log_softmax(1)
            for model in (live, load(tmp_path / "merged"), load(tmp_path / "base"))
        )
    run = check().run
    for figure, found in ((run.kl, merged), (run.base_kl, base)):
        expected = torch.nn.functional.kl_div(found, right, log_target=True, reduction="batchmean")
        assert figure == pytest.approx(expected.item(), rel=1e-3)
    assert run.top1 == pytest.approx((merged.argmax(1) == right.argmax(1)).double().mean().item())
    assert run.positions == len(right)
    assert_passes(check(weight=0.5))


def test_a_merge_that_is_absent_or_doubled(check, cli, tmp_path):
    save_adapter(tmp_path)
    merge(tmp_path, 2)
    assert "Merge again" in find_loss(check()).hint
    assert check("base").run.kept == 0 and find_loss(check("base"))
    done = cli(
        "check", tmp_path / "adapter", "--base", tmp_path / "base", "--merged", tmp_path / "base", "--run"
    )
    assert done.status == 3 and "keeps 0.0% of what was learned" in done.out


def test_a_merge_that_is_rounded_away(check, tmp_path):
    save_adapter(tmp_path, tiny_model().bfloat16(), size=4e-5)
    merge(tmp_path, rounding="nearest")
    assert "adapterctl merge" in find_loss(check()).hint
    merge(tmp_path, dtype="float32", force=True)
    assert check().run.kept > 0.99


def test_a_merge_without_its_tower(check, tmp_path):
    model = multimodal.tiny_multimodal("llava")
    model.save_pretrained(tmp_path / "base")
    words = tokenizer()
    words.add_tokens([f"<{number}>" for number in range(multimodal.IMAGE_TOKEN - len(words))])
    words.add_tokens(["<image>"], special_tokens=True)
    pictures = tf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"
    settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tf.LlavaProcessor(pictures, words, 4, chat_template=template, **settings).save_pretrained(
        tmp_path / "base"
    )
    live = multimodal.tuned(model, size=0.3, lora_alpha=0.02)
    multimodal.save_with_tower(live, tmp_path / "adapter")
    merge(tmp_path)
    assert_passes(check())
    merge(tmp_path, exclude=["*vision_tower*", "*projector*"], force=True)
    (tmp_path / "merged/adapterctl_receipt.json").unlink()
    assert "lacks the trained tower" in find_loss(check()).hint


@pytest.mark.parametrize(
    ("architecture", "auto", "settings", "task"),
    [
        ("bart", tf.AutoModelForSeq2SeqLM, {}, "SEQ_2_SEQ_LM"),
        ("llama", tf.AutoModelForSequenceClassification, {"num_labels": 3}, "SEQ_CLS"),
        ("llama", tf.AutoModelForSequenceClassification, {"num_labels": 1}, "SEQ_CLS"),
        ("bert", tf.AutoModelForTokenClassification, {"num_labels": 5}, "TOKEN_CLS"),
    ],
)
def test_other_tasks(architecture, auto, settings, task, check, tmp_path):
    save_base(tmp_path / "base", tiny_model(architecture))
    model = auto.from_pretrained(tmp_path / "base", **settings)
    trained(
        model, lora(task_type=task, target_modules=["q_proj", "v_proj", "fc1", "query", "value"])
    ).save_pretrained(tmp_path / "adapter")
    merge(tmp_path)
    assert_passes(check())
    merge(tmp_path, 0.1, force=True)
    find_loss(check())


def test_a_model_that_runs_past_its_new_end_token(check, tmp_path):
    model, chat = save_base(tmp_path / "base", tiny_model(vocab_size=len(tokenizer()))), tokenizer()
    chat.add_special_tokens({"eos_token": "<end>"})
    chat.chat_template = "{{ messages[0].content }} z"
    model.resize_token_embeddings(len(chat), mean_resizing=False)
    live = trained(model, lora(modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM"))
    optimizer = torch.optim.Adam([p for p in live.parameters() if p.requires_grad], 0.05)
    text = chat("a b c d z y <end>", return_tensors="pt").input_ids
    for _ in range(20):
        live(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    live.save_pretrained(tmp_path / "adapter")
    chat.save_pretrained(tmp_path / "adapter")
    merge(tmp_path)
    report = check()
    assert_passes(report)
    assert report.run.same_stops == 2
    (tmp_path / "merged/generation_config.json").write_text('{"eos_token_id": 2}')
    report = check()
    assert report.run.same_stops < 2 and "and goes on" in report.findings[-1].message
    assert "cannot-run" in [finding.code for finding in check("base").findings]


def test_the_forms_of_a_prompts_file_agree(check, tmp_path):
    save_adapter(tmp_path)
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "h"}] for text in PROMPTS]
    files = {
        "windows.txt": "\r\n\r\n".join(PROMPTS).encode("utf-16"),
        "chats.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in chats).encode(),
        "list.json": json.dumps([PROMPTS[0], {"prompt": PROMPTS[1]}], indent=2).encode(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        assert check("base", prompts=tmp_path / name).run == check("base").run
    (tmp_path / "bad.jsonl").write_text('"a"\n{"question": "b"}')
    with pytest.raises(adapterctl.InputError, match=r"line 2 of .* is not a prompt"):
        check("base", prompts=tmp_path / "bad.jsonl")


def test_memory_is_counted_before_anything_is_loaded(check, monkeypatch, tmp_path):
    save_adapter(tmp_path)
    merge(tmp_path)
    values = sum(parameter.numel() for parameter in tiny_model().parameters())
    monkeypatch.setattr(trial, "count_free_bytes", lambda device: 4 * values)
    report = check()
    assert report.ok and report.run.dtype == "bfloat16" and "would not fit" in report.warnings[0]
    monkeypatch.setattr(trial, "count_free_bytes", lambda device: values)
    with pytest.raises(adapterctl.AdapterctlError, match="needs about") as caught:
        check()
    assert caught.value.code == "out-of-memory"
