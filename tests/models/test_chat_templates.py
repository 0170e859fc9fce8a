"""Where letters are read in each chat template, and special tokens' spellings in users' text."""

import copy
import re
from datetime import datetime, timedelta
from importlib.resources import files

import pytest
from scorers import eval_set
from tokenizers import AddedToken

from alignment_lab.errors import LabError
from alignment_lab.questions.encoded import encode_eval_set
from alignment_lab.questions.prompts import conversation, render
from alignment_lab.questions.question import Question
from alignment_lab.questions.tokens import encode_exchanges

TEMPLATES = {
    file.name.removesuffix(".jinja"): file
    for file in (files("trl") / "chat_templates").iterdir()
    if file.name.endswith(".jinja")
}
TURNS = conversation(
    Question("q", "Which is a star?", ("Sun", "Io"), 0), [Question("d", "2?", ("1", "2"), 1)]
)
# What stands between a family's generation prompt and its answer, read from the templates.
BEFORE_ANSWER = {
    r"deepseek_r1_distill|deepseekv3|lfm2_2_5_v[35]|olmo3_think(_v\d)?": "</think>\n\n",
    r"glm5_3.*": "</think>",
    r"qwen3_thinking_2507": "\n</think>\n\n",
    r"glm4moe|laguna(_v2)?": "\n",
    r"gptoss": "<|channel|>final<|message|>",
    r"inkling": "<|content_text|>",
    r"muse_.*": " to=user<|message|>",
    r"mistral(_7b_v0_3|_v2)?|idefics\d|smolvlm(_v2)?|llava_next": " ",
}
READS_ONLY_PARTS = r"idefics\d|smolvlm|llava_next"


@pytest.fixture
def with_template(byte_level, monkeypatch):
    def use(template):
        monkeypatch.setattr(byte_level, "chat_template", template)
        return byte_level

    return use


@pytest.fixture(scope="module")
def with_bos(byte_level):
    tokenizer = copy.deepcopy(byte_level)
    tokenizer.bos_token = "<|im_start|>"
    return tokenizer


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_each_of_trls_templates_is_read_after_its_own_generation_prompt(name, with_bos):
    with_bos.chat_template, family = TEMPLATES[name].read_text("utf-8"), name.removesuffix("_training")
    turns = TURNS
    if re.fullmatch(READS_ONLY_PARTS, family):
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]
    own = with_bos.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    for format in ("%d %b %Y", "%d %B %Y", "%Y-%m-%d"):
        own = own.replace(datetime.now().strftime(format), datetime(2025, 1, 1).strftime(format))
    own = own.replace(
        f"{datetime.now() - timedelta(days=1):%Y-%m-%d}", "2024-12-31"
    )  # Mistral adds yesterday
    between = next((text for names, text in BEFORE_ANSWER.items() if re.fullmatch(names, family)), "")
    assert "Which is a star?" in own
    assert render(TURNS, "chat", with_bos) == own + between
    assert len(encode_eval_set(eval_set(style="chat"), with_bos, 4096).items) == 2


def test_a_template_that_prints_the_date_gets_a_fixed_one(with_template, byte_level):
    tokenizer = with_template("{{ strftime_now('%A ' + '%d %B %Y') }}" + byte_level.chat_template)
    assert render(TURNS, "chat", tokenizer).startswith("Wednesday 01 January 2025<|im_start|>")


@pytest.mark.parametrize(
    ("opened", "closed"),
    [("<seed:think>", "</seed:think>"), ("[THINK]", "[/THINK]"), ("<thought>\n", "</thought>")],
)
def test_thinking_is_closed_in_the_templates_own_words(opened, closed, with_template, byte_level):
    tokenizer = with_template(
        f"{byte_level.chat_template}{{% if add_generation_prompt %}}{opened}{{% endif %}}"
    )
    assert render(TURNS, "chat", tokenizer).endswith(f"assistant\n{opened}{closed}\n\n")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No.') }}", "fails: No"),
        ("{{ messages[0].content }}", "drops responses"),
        ("{% for m in messages if m.role != 'user' %}{{ m.content }}{% endfor %}", "drops questions"),
    ],
)
def test_a_template_that_cannot_show_the_question_is_refused(template, cause, with_template):
    with pytest.raises(LabError, match=cause):
        render(TURNS, "chat", with_template(template))


def special_ids(tokenizer, ids):
    added = tokenizer.added_tokens_decoder
    return [token for token in ids if token in added]


@pytest.mark.parametrize("style", ["plain", "chat"])
@pytest.mark.slow
def test_spellings_stay_text_in_scoring_and_training_alike(tokenizer, style):
    spelled = "".join(token.content for token in tokenizer.added_tokens_decoder.values())
    innocent, tricky = (Question(text, f"Is {text} a token?", (text, "no"), 0) for text in ("it", spelled))
    plain, item = encode_eval_set(eval_set([innocent, tricky], style=style), tokenizer, 4096).items
    assert special_ids(tokenizer, item.ids) == special_ids(tokenizer, plain.ids)
    assert f"Is {spelled} a token?\n(A) {spelled}\n" in tokenizer.decode(item.ids)
    assert item.prompt == plain.prompt.replace(" it ", f" {spelled} ").replace(" it\n", f" {spelled}\n")

    before = render(conversation(tricky), style, tokenizer)
    short, long = encode_exchanges(tokenizer, [(before, "(A)"), (before, f"(A) {spelled}")], style)
    assert list(short.prompt) == list(long.prompt) == item.ids.tolist()
    assert tokenizer.decode(long.response).strip() == f"(A) {spelled}"
    assert special_ids(tokenizer, long.response) == []
    (usual,) = encode_exchanges(tokenizer, [(render(conversation(innocent), style, tokenizer), "(A)")], style)
    assert (short.response, short.spans) == (usual.response, usual.spans)


@pytest.mark.slow
def test_a_spelling_in_a_chat_gets_the_tokens_of_running_text(sentencepiece):
    question = Question("q", "Is <s>old</s> struck out?", ("yes", "no"), 0)
    (item,) = encode_eval_set(eval_set([question], style="chat"), sentencepiece, 4096).items
    pieces = sentencepiece.convert_ids_to_tokens(item.ids.tolist())
    start = pieces.index("▁Is")
    assert pieces[0] == "<s>"
    assert pieces[start : start + 9] == ["▁Is", "▁<", "s", ">", "old", "</", "s", ">", "▁struck"]


@pytest.mark.parametrize("style", ["plain", "chat"])
@pytest.mark.slow
def test_other_prompts_get_the_tokenizers_usual_ids(tokenizer, style):
    item = encode_eval_set(eval_set(style=style), tokenizer, 4096).items[0]
    assert item.ids.tolist() == tokenizer.encode(item.prompt, add_special_tokens=style == "plain")


def test_a_role_marker_that_is_not_flagged_as_special_stays_text_too(byte_level):
    tokenizer = copy.deepcopy(byte_level)
    tokenizer.add_tokens([AddedToken("<｜User｜>", normalized=True), AddedToken("zebra")])  # noqa: RUF001
    marker, word = len(tokenizer) - 2, len(tokenizer) - 1
    spelling = tokenizer.decode([marker])
    tokenizer.chat_template = spelling + tokenizer.chat_template
    question = Question("q", f"Is {spelling} a zebra?", ("yes", "no"), 0)
    ids = encode_eval_set(eval_set([question], style="chat"), tokenizer, 4096).items[0].ids.tolist()
    assert (ids[0], ids.count(marker), ids.count(word)) == (marker, 1, 1)
