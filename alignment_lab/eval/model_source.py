"""From a model as the user gave it to something that scores, checked against what the run knows of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from alignment_lab import distributed
from alignment_lab.config.keywords import config_of, model_config
from alignment_lab.config.prompt import Format
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError
from alignment_lab.models.endpoint import Endpoint
from alignment_lab.progress import say
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.runs.training_record import TrainingRecord, model_ref

if TYPE_CHECKING:
    from alignment_lab.models.loading import Model
    from alignment_lab.models.scorer import Scorer
    from alignment_lab.models.served import EndpointScorer

# The keywords that say how to load weights, each with its default.
_LOCAL_ONLY = {name: field.default for name, field in ModelConfig.model_fields.items() if name != "name"}
_LOCAL_ONLY |= {"adapter": None, "adapter_scale": None, "tokenizer": None}


class _Scale(Config):
    adapter_scale: Annotated[float, Field(ge=0, le=10)]


@dataclass(frozen=True, eq=False)
class AnyModel:
    """A model that can be scored, here or behind a server."""

    ref: ModelRef
    scorer: "Scorer"

    @property
    def precision(self) -> str:
        """The name by which a calibrator records the precision."""
        return self.scorer.precision

    def resume_in(self, folder: Path, format: Format) -> None:
        """Prepare to go on with the unfinished answers in `folder`. Local weights have their digest."""

    def release(self, keeping: "AnyModel") -> None:
        """Free the weights' memory, unless `keeping` uses the same weights. A server has none here."""


@dataclass(frozen=True, eq=False)
class ServedModel(AnyModel):
    scorer: "EndpointScorer"

    def resume_in(self, folder: Path, format: Format) -> None:
        from alignment_lab.eval.stored_check import resumed_weights

        self.scorer.weights = resumed_weights(self.scorer, folder, format)


@dataclass(frozen=True, eq=False)
class OpenModel(AnyModel):
    """A model whose small files have been read. Its weights load when something is first scored."""

    model: "Model"

    @property
    def precision(self) -> str:
        return self.model.precision.name

    def release(self, keeping: AnyModel) -> None:
        if not (isinstance(keeping, OpenModel) and keeping.model is self.model):
            self.model.release()

    def without_adapter(self) -> "OpenModel":
        """The base model, on the same weights in memory."""
        from alignment_lab.models.local import LocalScorer

        return OpenModel(model_ref(self.model.name, None), LocalScorer(self.model), self.model)


@dataclass(frozen=True, eq=False)
class ModelSource:
    """A hub name or a folder with perhaps an adapter, a model in memory, or a model behind a server."""

    config: ModelConfig
    adapter: Path | None = None
    module: Any = field(default=None, repr=False)
    tokenizer: Any = field(default=None, repr=False)
    scale: float = 1.0
    """The share of its strength at which the adapter is used."""
    endpoint: Endpoint | None = None

    @classmethod
    def of(cls, model: Any, keywords: Mapping[str, Any], command: str) -> Self:
        """Check a command's `model`, and those of its keywords that say how to load it."""
        if keywords.get("endpoint") is not None:
            endpoint = Endpoint.checked(keywords["endpoint"])
            _refuse_local_options(model, keywords)
            return cls(model_config(model, keywords, command), endpoint=endpoint)
        tokenizer = keywords.get("tokenizer")
        if not isinstance(keywords.get("adapter"), str | Path | None):
            raise LabError(f"{command}: adapter is a folder. Pass a PeftModel as the model itself.")
        adapter = Path(keywords["adapter"]).expanduser() if keywords.get("adapter") else None
        scale = _checked_scale(keywords.get("adapter_scale"), adapter)
        if isinstance(model, str | Path):
            if tokenizer is not None:
                raise LabError(
                    f"{command}: tokenizer is for a model in memory. {model} is read with its own."
                )
            return cls(model_config(model, keywords, command), adapter, scale=scale)
        if not hasattr(model, "config"):
            raise LabError(
                f"{command}: model is a {type(model).__name__}. "
                "Give a hub name, a folder or a transformers model."
            )
        if tokenizer is None:
            raise LabError(f"{command}: a model in memory needs its tokenizer. Pass it as tokenizer=.")
        name = model.config.name_or_path or type(model).__name__
        return cls(model_config(name, keywords, command), adapter, model, tokenizer, scale)

    def beside(self, other: "ModelSource", opened: AnyModel) -> Self:
        """Take this model from the server of `other` if that lists its name, as it does an adapter's base."""
        is_listed = isinstance(opened, ServedModel) and self.config.name in opened.scorer.server.contexts
        is_files = self.module is not None or self.config.revision
        return replace(self, endpoint=other.endpoint) if is_listed and not is_files else self

    def open_any(self, run: Run | None = None) -> AnyModel:
        """Open local weights and check their device, or else connect to the server, which needs no torch."""
        if self.endpoint is None:
            opened = self.open(run)
            opened.model.require_device()
            return opened
        from alignment_lab.eval.stored_check import served_weights
        from alignment_lab.models.served import EndpointScorer
        from alignment_lab.models.server import Server

        scorer = EndpointScorer(Server(self.endpoint, self.config.name))
        if run:
            scorer.weights = served_weights(scorer, run)
        return ServedModel(model_ref(scorer.name, None), scorer)

    def open(self, run: Run | None = None) -> OpenModel:
        """Read the configuration and the tokenizer. This is where torch is first imported."""
        if self.endpoint:
            raise LabError("This command needs the weights themselves. Leave out --endpoint.")
        from alignment_lab.models.loading import Model
        from alignment_lab.models.local import LocalScorer

        if self.module is not None:
            model = Model.in_memory(self.module, self.tokenizer, self.config)
        else:
            model = Model(self.config, self.adapter)
        if run and model.commit and (first := run.first_commit(self.config, model.commit)) != model.commit:
            say(
                f"{model.name} has changed on the hub. {run.path} keeps the commit that it started with "
                f"({first[:7]}). For the new one, use another --out."
            )
            model = Model(self.config.model_copy(update={"revision": first}), self.adapter)
        if self.adapter and (record := TrainingRecord.of_adapter(self.adapter)):
            _require_its_base(self.adapter, record, model)
        ref = model_ref(model.name, self.adapter)
        if self.scale != 1:
            ref = replace(ref, variant={**ref.variant, "adapter_scale": self.scale})
        return OpenModel(ref, LocalScorer(model, self.adapter, self.scale), model)


def _refuse_local_options(model: Any, keywords: Mapping[str, Any]) -> None:
    if not isinstance(model, str | Path):
        raise LabError("With --endpoint, model is the name under which the server has it. Give that name.")
    for name, default in _LOCAL_ONLY.items():
        if keywords.get(name) is not None and keywords[name] != default:
            raise LabError(
                f"--{name.replace('_', '-')} says how to load a model here, and with --endpoint the server "
                "has loaded it. Leave the option out, and set it where the server is started."
            )
    if distributed.count() > 1:
        raise LabError("--endpoint needs only one process. Start it without torchrun or accelerate launch.")


def _checked_scale(scale: Any, adapter: Path | None) -> float:
    if scale is None:
        return 1.0
    if adapter is None:
        raise LabError("--adapter-scale weakens an adapter, and none is given. Add --adapter.")
    return config_of(_Scale, {"adapter_scale": scale}, "--adapter-scale").adapter_scale


def _require_its_base(adapter: Path, record: TrainingRecord, model: "Model") -> None:
    if record.parts["model weights"] == model.weights:
        return
    # A record of format 1 cannot tell other weights from a copy, and quantising changes every value.
    if record.tensors is None or model.precision.prequantized:
        say(f"Note: {adapter} was trained on other weights than {model.name}, or on another copy of them.")
    elif record.tensors != model.tensors:
        raise LabError(
            f"{adapter} was trained on {record.model}, and {model.name} has other weights, so its scores "
            "would mean nothing. Give that model at the same revision, or a copy of it."
        )
