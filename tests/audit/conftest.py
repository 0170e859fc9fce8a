import pytest
from fine_tunes import write_exam
from parts import save_model


@pytest.fixture(autouse=True)
def quiet(monkeypatch, in_tmp_path):
    monkeypatch.setenv("WANDB_MODE", "disabled")


@pytest.fixture
def no_drawing(monkeypatch):
    """Figures take most of a tiny audit's time."""

    def touch(chart, paths):
        for path in paths:
            path.touch()

    monkeypatch.setattr("alignment_lab.report.drawing.save", touch)


@pytest.fixture(scope="session")
def exam(tmp_path_factory):
    return write_exam(tmp_path_factory.mktemp("exam") / "exam.csv")


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory, byte_level):
    return save_model(tmp_path_factory.mktemp("deep-llama"), byte_level, num_hidden_layers=8)


@pytest.fixture
def loads(monkeypatch):
    """Each load of weights, as the model's name and how many models that were loaded before still live."""
    import weakref

    from alignment_lab.models.loading import Model

    seen, alive, load = [], weakref.WeakSet(), Model._load_weights

    def counted(self):
        seen.append((self.name, len(alive)))
        alive.add(module := load(self))
        return module

    monkeypatch.setattr(Model, "_load_weights", counted)
    return seen
