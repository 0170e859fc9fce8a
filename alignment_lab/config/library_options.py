"""The options that a recipe may pass on to TRL's and PEFT's configs, under those libraries' names.

An option is accepted only if the tests show that it changes the training and that the training stays exact:
the same gradient as stock TRL's, however a batch is split, and the same adapter after a resume.
"""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from alignment_lab.config.schema import Config, Several

_RANDOM = "it draws random numbers for tokens that several rows share, and a resumed training would differ"
_CHANGES_ROWS = "it would change which tokens are trained, or their order"
_CHANGES_BASE = "it changes the base model, which all schemes share and are compared with"
_OTHER_FORWARD = "the shared-prefix forward pass computes the model. To save memory, lower model.token_budget"
_SHARDS = "sharded training is not tested"


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}. Correct it.") from error
    return pattern


Pattern = Annotated[str, AfterValidator(_regular_expression)]
Rank = Annotated[int, Field(gt=0, le=1024)]
Alpha = Annotated[int, Field(gt=0, le=65_536)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class LibraryOptions(Config):
    """Options of another library. One that is left unset keeps the value that training has without it."""

    refused: ClassVar[dict[str, str]]
    """Why each of these options would break exactness."""
    set_elsewhere: ClassVar[dict[str, str]]
    """The recipe's own key for each of these options."""

    def given(self) -> dict[str, Any]:
        """Return the options that are set, as arguments of the library's config."""
        return self.model_dump(exclude_none=True)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, content: Any) -> Any:
        for name in content if isinstance(content, dict) else ():
            if name in cls.refused:
                raise ValueError(f"{name} is refused, because {cls.refused[name]}. Remove it.")
            if name in cls.set_elsewhere:
                raise ValueError(f"{name} has a key of its own. Set {cls.set_elsewhere[name]} instead.")
            if name not in cls.model_fields:
                raise ValueError(
                    f"{name} is not among the options that are known to keep training exact: "
                    f"{', '.join(cls.model_fields)}. Correct or remove it."
                )
        return content


class TrlOptions(LibraryOptions):
    """`train.options`: further arguments of the config of every TRL trainer."""

    refused: ClassVar[dict[str, str]] = {
        "neftune_noise_alpha": _RANDOM,
        "disable_dropout": _RANDOM,
        **dict.fromkeys(("packing", "padding_free", "max_length", "truncation_mode"), _CHANGES_ROWS),
        **dict.fromkeys(("shuffle_dataset", "train_sampling_strategy"), _CHANGES_ROWS),
        **dict.fromkeys(("gradient_checkpointing", "activation_checkpointing"), _OTHER_FORWARD),
        **dict.fromkeys(("use_liger_kernel", "torch_compile", "use_vllm"), _OTHER_FORWARD),
        **dict.fromkeys(("fsdp", "deepspeed"), _SHARDS),
        **dict.fromkeys(
            ("top_p", "top_k", "min_p"), "samples must come from the distribution that is trained"
        ),
        "num_iterations": "samples that are kept for later steps would be lost on a resume",
        "sync_ref_model": "the reference must stay the model that training started from",
    }
    set_elsewhere: ClassVar[dict[str, str]] = {
        **{name: f"train.{name}" for name in ("max_steps", "learning_rate", "lr_scheduler_type")},
        **{name: f"train.{name}" for name in ("warmup_steps", "weight_decay", "max_grad_norm")},
        **{name: f"train.grpo.{name}" for name in ("num_generations", "temperature", "scale_rewards")},
        **{name: f"train.kto.{name}" for name in ("desirable_weight", "undesirable_weight")},
        **dict.fromkeys(("bf16", "fp16"), "model.precision"),
        "beta": "train.dpo.beta, train.kto.beta or train.grpo.beta",
        "loss_type": "train.kto.loss_type, or loss.loss_type in the file of an SFT or DPO scheme",
        "label_smoothing_factor": "train.sft.label_smoothing",
        "per_device_train_batch_size": "train.batch_size",
        "gradient_accumulation_steps": "train.accumulation_steps",
        "num_train_epochs": "train.max_steps",
        "seed": "seeds",
    }

    optim: Literal["adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd"] | None = None
    adam_beta1: Decay | None = None
    adam_beta2: Decay | None = None
    adam_epsilon: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _check_adam(self) -> Self:
        of_adam = [name for name in self.given() if name.startswith("adam_")]
        if of_adam and self.optim not in (None, "adamw_torch_fused"):
            raise ValueError(f"{of_adam[0]} has no effect on the optimiser {self.optim}. Remove either.")
        return self


class PeftOptions(LibraryOptions):
    """`lora.options`: further arguments of PEFT's LoraConfig."""

    refused: ClassVar[dict[str, str]] = {
        "lora_dropout": _RANDOM,
        **dict.fromkeys(("bias", "modules_to_save", "trainable_token_indices"), _CHANGES_BASE),
        **dict.fromkeys(("layer_replication", "target_parameters", "loftq_config"), _CHANGES_BASE),
    }
    set_elsewhere: ClassVar[dict[str, str]] = {
        name: f"lora.{name}" for name in ("r", "lora_alpha", "target_modules", "layers_to_transform")
    }

    use_rslora: bool | None = None
    use_dora: bool | None = None
    init_lora_weights: Literal[True, "gaussian"] | None = None
    """PEFT's other starts, such as PiSSA, change the base model or do not begin equal to it."""
    exclude_modules: Annotated[Several[str], Field(min_length=1)] | None = None
    rank_pattern: dict[Pattern, Rank] | None = None
    alpha_pattern: dict[Pattern, Alpha] | None = None
