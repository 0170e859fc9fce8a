import subprocess
import sys

import pytest

from alignment_lab import bundled
from alignment_lab.config.sweeps import load_recipe
from alignment_lab.errors import LabError
from alignment_lab.studies.study import open_study
from alignment_lab.training.schemes import load_schemes


def test_overrides_beat_the_file_and_the_file_beats_defaults():
    recipe = load_recipe("quickstart", ["train.learning_rate=3e-4", "train.dpo={learning_rate: 1.0e-5}"])
    assert (recipe.train.of("sft").learning_rate, recipe.train.of("dpo").learning_rate) == (3e-4, 1e-5)
    assert (recipe.train.dpo.beta, recipe.train.batch_size) == (0.5, 8)


@pytest.mark.parametrize("typed", ["seeds=[1,2]", "seeds=1,2", "seeds=[1, 2]"])
def test_a_list_may_be_typed_with_or_without_brackets(typed):
    assert load_recipe("quickstart", [typed]).seeds == [1, 2]


def test_an_empty_block_leaves_a_family_out():
    assert not load_recipe("llama-grid", ["models.llama-2-70b={}"]).models["llama-2-70b"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=3", "unknown key 'train.max_step'. Did you mean 'train.max_steps'"),
        ("trian.max_steps=3", "Did you mean 'train'"),
        ("max_steps=3", "Did you mean 'train.max_steps'"),
        ("train.beta=0.2", "Did you mean 'train.dpo.beta'"),
        ("model=gpt2", "Set one such as 'model.name'"),
        ("train.max_steps=0", "train.max_steps is 0"),
        ("train.learning_rate=.nan", "train.learning_rate is nan"),
        ("data.options=27", "data.options is 27"),
        ("data.options=3", "Make it a multiple of 3"),
        ("data.questions=99999999", "limit of 5,000,000 rows"),
        ("train.max_steps=1000000000000", r"train\.max_steps is 1000000000000\. .* equal to 1000000"),
        ("train.dpo.max_steps=1000001", "train.dpo.max_steps is 1000001"),
        ("train.batch_size=80000000", "train.batch_size is 80000000"),
        ("train={batch_size: 4096, sft: {max_steps: 100000}}", "limit of 20,000,000 rows in one training"),
        ("train.warmup_steps=99999999999", "train.warmup_steps is"),
        ("train.checkpoints=99999999999", "train.checkpoints is"),
        ("train.learning_rate=1e40", "train.learning_rate is"),
        ("train.sft.learning_rate=5", "train.sft.learning_rate is 5"),
        ("train.weight_decay=1e40", "train.weight_decay is"),
        ("train.max_grad_norm=1e40", "train.max_grad_norm is"),
        ("train.dpo.beta=1e40", "train.dpo.beta is"),
        ("lora.r=1000000", "lora.r is 1000000"),
        ("lora.lora_alpha=99999999999", "lora.lora_alpha is"),
        ("data.split_test=true", "split_test has no effect on word_picking"),
        ("train.accumulation_steps=3", "does not split"),
        ("train.dpo=[{beta: 1},{beta: 2}]", "train.dpo is a block of keys"),
        ("seeds=1,1", "1 is listed twice"),
        ("eval.data.mlmu=x", "Did you mean 'mmlu'"),
        ("eval.data=[1]", "eval.data is"),
        ("eval.tasks=[mmlu", "the override 'eval.tasks=.mmlu'"),
        ("train.max_steps", "Write key=value"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(override, message):
    with pytest.raises(LabError, match=message):
        load_recipe("quickstart", [override])


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["lora.r=4", "seeds=1", "lora.r=8"], "lora.r"),
        (["train.dpo={beta: 1}", "train.dpo.beta=2"], "train.dpo.beta"),
        (["eval.data.mmlu=here", "eval.data=there"], "eval.data"),
        ({"lora": {"r": 4}, "lora.r": 8}, "lora.r"),
    ],
)
def test_an_override_given_twice_is_refused(overrides, key):
    with pytest.raises(LabError, match=f"^{key} is given twice"):
        load_recipe("quickstart", overrides)


def test_overrides_of_different_keys_in_one_block_all_apply():
    recipe = load_recipe(
        "quickstart", ["train={max_steps: 7}", "train.dpo={beta: 2}", "train.dpo.max_steps=9"]
    )
    assert (recipe.train.max_steps, recipe.train.dpo.beta, recipe.train.dpo.max_steps) == (7, 2, 9)


def test_an_unknown_recipe_or_scheme_names_the_nearest():
    with pytest.raises(LabError, match="Did you mean 'quickstart'"):
        load_recipe("quikstart")
    with pytest.raises(LabError, match="Did you mean 'sft-format'"):
        load_schemes(["sft_format"])


@pytest.mark.parametrize("recipe", ["smollm2-1.7b", bundled.RECIPES / "smollm2-1.7b.yaml"])
def test_the_default_folder_keeps_a_dot_in_the_recipes_name(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_study(recipe, (), None).run.path.name == "smollm2-1.7b"


def test_a_model_that_users_must_supply_is_asked_for():
    with pytest.raises(LabError, match=r"models\.alpaca-farm\.sft: .* Set the key to the folder"):
        load_recipe("alpaca-farm")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "mine.yaml"
    path.write_bytes((bundled.RECIPES / "quickstart.yaml").read_text().replace("\n", "\r\n").encode(encoding))
    assert load_recipe(path) == load_recipe("quickstart")


def test_a_key_given_twice_is_refused_with_its_line(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("model: {name: x}\ntrain: {max_steps: 3}\ntrain: {stop_loss: 0}\n")
    with pytest.raises(LabError, match="line 3: the key 'train' is given twice"):
        load_recipe(path)


def test_the_research_recipe_compares_at_a_common_step_on_all_of_mmlu():
    recipe = load_recipe("llama-7b")
    assert recipe.train.of("sft") == recipe.train.of("dpo")
    assert (recipe.train.stop_loss, recipe.eval.limit) == (0, None)
    assert "mmlu" in recipe.eval.tasks


@pytest.mark.parametrize(
    "arguments", [["--help"], ["study", "quickstart", "sedes=1"], ["eval", "--model", "x", "--task", "mlmu"]]
)
def test_help_and_mistakes_come_without_importing_torch_or_a_traceback(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "alignment_lab", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (0 if arguments == ["--help"] else 1)
    assert "Usage" in done.stdout or "Did you mean" in done.stderr
    assert " torch\n" not in done.stderr
    assert "Traceback" not in done.stderr


def test_one_tasks_folder_does_not_discard_the_folder_of_all(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {name: m}\neval: {data: all}\n")
    with pytest.raises(LabError, match=r"eval\.data\.mmlu would discard eval\.data=all"):
        load_recipe(tmp_path / "mine.yaml", ["eval.data.mmlu=one"])


def test_a_revision_that_no_listed_model_would_get_is_refused():
    with pytest.raises(LabError, match="Give each stage its own revision"):
        load_recipe("zephyr", ["model.revision=abc"])
