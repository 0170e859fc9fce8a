import os

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ |= {"WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1", "TIKTOKEN_CACHE_DIR": ""}


@pytest.fixture(scope="session")
def byte_level():
    from stand_ins import byte_level_tokenizer

    return byte_level_tokenizer()


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    from parts import sentencepiece_tokenizer

    return sentencepiece_tokenizer(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def llama3():
    from parts import llama3_tokenizer

    return llama3_tokenizer()


@pytest.fixture(params=["byte_level", "sentencepiece", "llama3"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, byte_level):
    """A folder that holds a random two-layer Llama."""
    from parts import save_model

    return save_model(tmp_path_factory.mktemp("tiny-llama"), byte_level)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Work in an empty folder, as a user with relative paths does."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def small(tiny_model):
    """Overrides that make any recipe run in a moment."""
    return [
        f"model.name={tiny_model}",
        "train.max_steps=3",
        "train.stop_loss=0",
        "train.learning_rate=0.01",
        "data.questions=8",
        "eval.limit=12",
        "eval.checkpoint_limit=5",
        "wandb.mode=disabled",
    ]
