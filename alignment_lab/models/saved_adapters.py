"""Attaching an adapter that PEFT saved, exactly as it was trained, or refusing it with the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import load_peft_weights, set_peft_model_state_dict
from transformers import PreTrainedModel

from alignment_lab.errors import LabError
from alignment_lab.models.budget import is_out_of_memory
from alignment_lab.models.files import adapter_weight_files, explained

# The values of `init_lora_weights` that leave the base's weights alone.
_HARMLESS_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
# Those that change the base's weights in a way that is not saved, and what the change depended on.
_LOST_STARTS = {
    "pissa_niter": "a randomised SVD",
    "corda": "statistics of the training data",
    "astra": "statistics of the training data",
    "lora_ga": "gradients on the training data",
}
_WRAPPER_NAME = re.compile(r"\.(language_model|visual|vision_tower|vision_model)\.")
_COMPILED = "_orig_mod."  # torch.compile puts this into the name of every module
_REMEDY = "Give the model that the adapter was trained on."


class SavedAdapter:
    """The configuration and weights of a LoRA adapter in a folder."""

    def __init__(self, folder: Path, scale: float = 1.0) -> None:
        """`scale` multiplies the change that the adapter makes to each weight."""
        self.folder, self._scale = folder, scale
        adapter_weight_files(folder)
        with explained(str(folder), "It must be a LoRA adapter that PEFT saved."):
            self.config = PeftConfig.from_pretrained(str(folder))
            require_lora(self.config, str(folder))
            weights = load_peft_weights(str(folder), device="cpu")
        self._weights = {name.replace(_COMPILED, ""): tensor for name, tensor in weights.items()}
        self._start = str(self.config.init_lora_weights).lower()
        self._require_reproducible()
        if scale != 1 and (self.changes_base or self.config.use_dora):
            raise LabError(
                f"{folder} does more than add low-rank products to its base (DoRA, PiSSA, or layers saved "
                "whole), so no scale gives a part of its strength. Leave out --adapter-scale."
            )
        self.config.inference_mode, self.config.base_model_name_or_path = True, None
        if isinstance(self.config.target_modules, set):
            self.config.target_modules = {name.replace(_COMPILED, "") for name in self.config.target_modules}

    @property
    def trained_on_wrapper(self) -> bool:
        """Whether its weights are named for a multimodal model, and not for the text model inside."""
        return any(_WRAPPER_NAME.search(name) for name in self._weights)

    @property
    def changes_base(self) -> bool:
        """Whether attaching it overwrites or rearranges parts of the base, which unloading does not undo."""
        config = self.config
        return bool(
            self._start not in _HARMLESS_STARTS
            or config.kasa_config
            or config.layer_replication
            or config.modules_to_save
            or config.trainable_token_indices
            or config.target_parameters
            or any(".lora_" not in name for name in self._weights)  # biases or whole embeddings
        )

    @contextmanager
    def attached(self, model: PreTrainedModel) -> Iterator[PeftModel]:
        """Attach the adapter in eval mode, and unload it afterwards. Merging it would change the outputs."""
        with self._misfits_explained():
            self._resize_vocabulary(model)
            adapted = get_peft_model(model, self.config)
        try:
            self.load_into(adapted)
            for layer in adapted.modules():
                if isinstance(layer, LoraLayer):
                    layer.scale_layer(self._scale)
            yield adapted.eval()
        finally:
            adapted.unload()

    def load_into(self, adapted: PeftModel) -> None:
        """Load the weights strictly. PEFT only warns of those that are left over or missing."""
        with self._misfits_explained():
            report = set_peft_model_state_dict(adapted, self._weights)
        absent = set(report.missing_keys)
        weights = dict(adapted.named_parameters(remove_duplicate=False))
        loaded = {id(weight) for name, weight in weights.items() if name not in absent}  # tied ones included
        missing = [
            name for name, weight in weights.items() if ".default" in name and id(weight) not in loaded
        ]
        # With its embeddings PEFT saves a second copy of some adapter weights, under their inner names.
        inner_names = {name.replace(".default", "") for name in weights}
        unused = [name for name in report.unexpected_keys if name not in inner_names]
        faults = [
            f"{len(names)} {fault}, such as {names[0]}"
            for names, fault in (
                (unused, "of its weights have no place in the model"),
                (missing, "weights that its adapter_config.json calls for are missing"),
            )
            if names
        ]
        if faults:
            raise LabError(f"{self.folder} does not fit this model: {'; '.join(faults)}. {_REMEDY}")

    def _require_reproducible(self) -> None:
        for start, source in _LOST_STARTS.items():
            if self._start.startswith(start):
                raise LabError(
                    f"{self.folder} cannot be reproduced: init_lora_weights='{self._start}' changed its base "
                    f"using {source}, and that change was not saved. Save the adapter with PEFT's "
                    "path_initial_model_for_weight_conversion, or save the merged model and score that."
                )
        if self.config.arrow_config:
            raise LabError(
                f"{self.folder} cannot be reproduced: Arrow routes between other adapters, which are not "
                "saved with it. Build the model in Python, and pass that model."
            )

    def _resize_vocabulary(self, model: PreTrainedModel) -> None:
        """Resize the model's vocabulary as it was for training, provided that every new row was saved."""
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        rows = [self._saved_rows(model, layer) for layer in (embeddings, head)]
        present = len(embeddings.weight)
        sizes = [
            len(each) if isinstance(each, range) else max(*each, present - 1) + 1 for each in rows if each
        ]
        if not sizes or (size := max(sizes)) == present:
            return
        complete = [set(range(present, size)) <= set(each) for each in rows]
        if not (any(complete) if head.weight is embeddings.weight else all(complete)):
            raise LabError(
                f"{self.folder} cannot be reproduced: it was trained with {size:,} tokens where the model "
                f"has {present:,}, and not all new rows of the embeddings and the head were saved. Save it "
                "again with save_embedding_layers=True."
            )
        model.resize_token_embeddings(size, mean_resizing=False)

    def _saved_rows(self, model: PreTrainedModel, layer: object) -> range | list[int]:
        """List the rows of the embeddings or the head that were saved: a range if the whole matrix was."""
        path = next((path for path, module in model.named_modules() if module is layer), "")
        name = path.rpartition(".")[2]
        whole = re.compile(rf"\.{name}(\.(token_adapter|base_layer|original_module))*\.weight$")
        for key, tensor in self._weights.items():
            if whole.search(key):
                return range(len(tensor))
        tokens = self.config.trainable_token_indices or {}
        if isinstance(tokens, dict):
            return next((rows for target, rows in tokens.items() if target.endswith(name)), [])
        return tokens if layer is model.get_input_embeddings() else []

    @contextmanager
    def _misfits_explained(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, RuntimeError, ImportError) as error:
            if is_out_of_memory(error):
                raise LabError(
                    f"Memory runs out while attaching {self.folder}. Free the device, or use a larger one."
                ) from error
            cause = " ".join(line.strip() for line in str(error).splitlines()[:2]).rstrip(".")
            if isinstance(error, KeyError):
                cause = f"the weight {cause} is missing"
            raise LabError(f"{self.folder} does not fit this model: {cause}. {_REMEDY}") from error


def require_lora(config: PeftConfig, source: str) -> None:
    """Refuse PEFT's other methods, which are not tested against the fast path."""
    if not isinstance(config, LoraConfig):
        raise LabError(f"{source} is not plain LoRA. Merge it into its base, and score that model.")
