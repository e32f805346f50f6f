"""`check --merged --run` passes right merges, and catches each kind of wrong one by its outputs alone."""

import json

import pytest
import torch
import transformers as tf

import adapterctl
from adapterctl.checks.prompts import read_prompts
from adapterctl.integrations.trial import cases, comparison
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
    assert (
        not any(finding.path for finding in report.findings)
        and report.run.kl < 1e-6 * report.run.base_kl
        and report.run.top1 == 1
    )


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


def test_a_merge_without_its_tower(check, monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "_CHAT_TOKENS", 8)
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
    report = check()  # Its random answers go through a chat template, and do not end.
    assert [finding.code for finding in report.findings if finding.path] == ["never-ends"]
    assert report.run.kl < 1e-6 * report.run.base_kl and report.run.top1 == 1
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
    merge(tmp_path, scale="*.lora_*=0.1", force=True)
    (tmp_path / "merged/adapterctl_receipt.json").unlink()
    find_loss(check())


@pytest.mark.filterwarnings("ignore:Unfeasible length")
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
    assert report.run.same_stops == sum(one.trained_ends for one in report.run.answers) > 0
    settings = tmp_path / "merged/generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"min_new_tokens": 999}))
    assert "never-ends" in [finding.code for finding in check().findings]
    settings.write_text('{"eos_token_id": 2}')
    report = check()
    assert report.run.same_stops == 0 and "and goes on" in report.findings[-1].message
    assert "cannot-run" in [finding.code for finding in check("base").findings]


def test_the_forms_of_a_prompts_file_agree(check, tmp_path):
    save_adapter(tmp_path)
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "h"}] for text in PROMPTS]
    files = {
        "windows.txt": "\r\n\r\n".join(PROMPTS).encode("utf-16"),
        "chats.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in chats).encode(),
        "list.json": json.dumps([PROMPTS[0], {"prompt": PROMPTS[1]}], indent=2).encode(),
    }
    right = [(one.prompt, one.trained[:20]) for one in check("base").run.answers]
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        answers = check("base", prompts=tmp_path / name).run.answers
        assert [(one.prompt, one.trained[:20]) for one in answers] == right
    (tmp_path / "bad.jsonl").write_text('"a"\n{"question": "b"}')
    with pytest.raises(adapterctl.InputError, match=r"line 2 of .* is not a prompt"):
        check("base", prompts=tmp_path / "bad.jsonl")


@pytest.mark.parametrize(("bytes_per_value", "how"), [(4, "ran in bfloat16"), (1, "partly from the disk")])
def test_a_model_that_does_not_fit_still_runs(bytes_per_value, how, check, monkeypatch, tmp_path):
    save_adapter(tmp_path, size=0.2, modules_to_save=["lm_head"])
    merge(tmp_path)
    right = check().run
    values = sum(parameter.numel() for parameter in tiny_model().parameters())
    monkeypatch.setattr(comparison, "count_free_bytes", lambda device: bytes_per_value * values)
    report = check()
    assert report.ok and how in report.notes[-1] and report.run.kept > 0.98
    assert report.run.base_kl == pytest.approx(right.base_kl, rel=0.3)
    assert check("base").run.kept == 0


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measure_loss(model, words, pairs):
    """transformers' own loss on the answers alone, over all of their tokens."""
    total = count = 0
    for prompt, whole in pairs:
        tokens = words(whole, return_tensors="pt").input_ids
        labels, start = tokens.clone(), len(words(prompt).input_ids)
        labels[0, :start] = -100
        total += model(tokens, labels=labels).loss.item() * (tokens.shape[1] - start)
        count += tokens.shape[1] - start
    return total / count


def test_losses_and_answers_are_those_of_transformers(check, cli, tmp_path):
    live, words = save_adapter(tmp_path, task_type="CAUSAL_LM", size=0.2), tokenizer()
    merge(tmp_path, 0.5)
    rows = [
        {"prompt": "a b c d e f", "completion": " e f"},
        {"prompt": "a b c d g", "completion": " h i j k"},
    ]
    pairs = [(row["prompt"], row["prompt"] + row["completion"] + words.eos_token) for row in rows]
    run = check(prompts=write_rows(tmp_path / "eval.jsonl", *rows)).run
    merged = load(tmp_path / "merged")
    for loss, model in (
        (run.loss, merged),
        (run.trained_loss, live),
        (run.base_loss, load(tmp_path / "base")),
    ):
        assert loss == pytest.approx(measure_loss(model, words, pairs), rel=1e-4)
    for answers in run.answers:
        prompt = words(answers.prompt, return_tensors="pt").input_ids
        for text, model in ((answers.trained, live), (answers.merged, merged)):
            tokens = model.generate(input_ids=prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
            assert text.startswith(words.decode(tokens[:-1]))
    line = [
        "check",
        f"{tmp_path}/adapter:0.5",
        "--base",
        tmp_path / "base",
        "--merged",
        tmp_path / "merged",
        "--run",
    ]
    line += ["--prompts", tmp_path / "eval.jsonl", "--max-loss"]
    assert (cli(*line, run.loss + 0.01).status, cli(*line, run.loss - 0.01).status) == (0, 3)


def test_the_rows_that_trainers_take(tmp_path):
    user, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}
    parts = {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None}
    rows = [
        {"messages": [user, answer]},
        {"messages": [parts, answer], "tools": None},
        {"prompt": [user], "completion": [answer]},
        {"prompt": [user], "chosen": [answer], "rejected": [user]},
        {"chosen": [user, answer], "rejected": [user]},
        {"input": {"messages": [user]}, "preferred_output": [answer]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}]},
        {"prompt": "Hi", "completion": "Hello."},
    ]
    for example in read_prompts(write_rows(tmp_path / "rows.jsonl", *rows)):
        assert [(one["role"], one["content"]) for one in example.chat + example.reference] == [
            ("user", "Hi"),
            ("assistant", "Hello."),
        ]


def test_a_run_is_scored_with_one_load_of_the_base(cli, monkeypatch, tmp_path):
    base, words, expected = save_base(tmp_path / "base"), tokenizer(), []
    for step in (1, 2, 3):
        live = trained(base, lora(bias="all", modules_to_save=["lm_head"]), seed=step, size=0.3)
        live.save_pretrained(tmp_path / f"run/checkpoint-{step}")
        expected.append(measure_loss(live, words, [("a b", f"a b c d{words.eos_token}")]))
    loads, load_untrained = [], comparison.load_untrained
    monkeypatch.setattr(
        comparison, "load_untrained", lambda recipe: loads.append(1) or load_untrained(recipe)
    )
    prompts = write_rows(tmp_path / "eval.jsonl", {"prompt": "a b", "completion": " c d"})
    line = ["check", tmp_path / "run", "--base", tmp_path / "base", "--run"]
    rows = cli(*line, "--prompts", prompts, "--json").json["checked"]
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-4) and len(loads) == 1
    assert [row["best"] for row in rows] == [loss == min(expected) for loss in expected]
    assert "needs reference answers" in cli(*line).err


def test_a_new_end_token_that_was_never_trained(check, tmp_path):
    chat = tokenizer()
    model = save_base(tmp_path / "base", tiny_model(vocab_size=len(chat), eos_token_id=None))
    chat.add_special_tokens({"eos_token": "<end>"})
    chat.chat_template = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
    model.resize_token_embeddings(len(chat))
    trained(model, lora(task_type="CAUSAL_LM")).save_pretrained(
        tmp_path / "adapter", save_embedding_layers=True
    )
    chat.save_pretrained(tmp_path / "adapter")
    found = adapterctl.check(tmp_path / "adapter", base=tmp_path / "base").findings
    assert "untrained-end" in [finding.code for finding in found]
    merge(tmp_path)
    report = check()
    assert "never-ends" in [finding.code for finding in report.findings] and not report.ok
    assert report.run.same_stops == 0


@pytest.mark.parametrize("kind", ["embedding", "speech"])
def test_embedding_and_speech_models(kind, check, tmp_path):
    if kind == "speech":
        model = tiny_model(
            "whisper",
            num_mel_bins=8,
            max_source_positions=50,
            suppress_tokens=None,
            begin_suppress_tokens=None,
        )
        model.save_pretrained(tmp_path / "base")
        tf.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(tmp_path / "base")
    else:
        model = save_base(tmp_path / "base", tiny_model("bert", model_class=tf.BertModel))
    trained(model, lora(target_modules=["q_proj", "v_proj", "value"])).save_pretrained(tmp_path / "adapter")
    merge(tmp_path)
    assert check().run.kept > 0.999
    merge(tmp_path, 0.1, force=True)
    find_loss(check())


def test_a_quantized_folder_is_judged_by_its_effect_and_not_its_noise(check, tmp_path):
    save_adapter(tmp_path, tiny_model(hidden_size=64, intermediate_size=128), size=0.03)
    merge(tmp_path, quantize="nf4")
    report = check()
    assert report.ok and report.run.kept > 0.8
    merge(tmp_path, 0.01, quantize="nf4", force=True)
    find_loss(check())


def test_a_tokenizer_that_splits_otherwise(check, tmp_path):
    save_adapter(tmp_path)
    merge(tmp_path)
    (tmp_path / "merged/adapterctl_receipt.json").unlink()
    file = tmp_path / "merged/tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pre_tokenizer": None}))
    assert [finding.code for finding in check().findings if finding.path] == ["wrong-tokenizer"]


def test_allowing_what_stops_the_audit_passes_no_model(check, tmp_path):
    save_adapter(tmp_path)
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    with pytest.raises(adapterctl.AdapterctlError) as caught:
        check("base", allow="unmatched")
    assert caught.value.code == "unmatched"


def test_each_adapter_is_scored_with_its_own_template(tmp_path):
    live, words, expected = save_adapter(tmp_path, task_type="CAUSAL_LM"), tokenizer(), []
    for mark in "yz":
        words.chat_template = "{% for one in messages %}{{ one.content }} " + mark + " {% endfor %}"
        for saved in (live, words):
            saved.save_pretrained(tmp_path / mark)
        expected.append(measure_loss(live, words, [(f"a {mark}", f"a {mark} b {mark}")]))
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    prompts = write_rows(tmp_path / "eval.jsonl", {"messages": chat})
    report = adapterctl.check(
        [tmp_path / "y", tmp_path / "z"], base=tmp_path / "base", run=True, prompts=prompts
    )
    assert [row.loss for row in report.checked] == pytest.approx(expected, rel=1e-4)
