"""Writing a calibrated model as an ordinary Hugging Face folder, and checking it in stock transformers."""

import gc
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import SafetensorError

from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator
from alignment_lab.errors import LabError
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.model_source import ModelSource, OpenModel
from alignment_lab.exporting.card import Card
from alignment_lab.exporting.client_prompt import ClientPrompt
from alignment_lab.exporting.matching import with_folded
from alignment_lab.exporting.record import CALIBRATOR, CARD, ExportRecord, file_of, record_of
from alignment_lab.models.devices import device_map
from alignment_lab.models.folding import fold_temperature, merge
from alignment_lab.models.loading import Model, transient_bars
from alignment_lab.models.saved_adapters import SavedAdapter
from alignment_lab.progress import say
from alignment_lab.questions.question import Question
from alignment_lab.storage import write_text

TOLERANCE = 1e-4
# llama.cpp's converter reads the first, and vLLM the next two for a multimodal model.
_COPIED = ("tokenizer.model", "preprocessor_config.json", "processor_config.json", "LICENSE", "LICENSE.txt")


@dataclass(frozen=True)
class Exporter:
    source: ModelSource
    opened: OpenModel
    calibrator: Calibrator
    temperature: float
    prompt: ClientPrompt

    def write(
        self, folder: Path, name: str, questions: Sequence[Question], expected: Sequence[Floats]
    ) -> float:
        """Fill `folder`, and return how far its answers to `questions` are from the `expected` ones."""
        model = self.opened.model
        earlier = record_of(model.name, model.commit)
        total = self.temperature * (earlier.total_temperature if earlier else 1)
        loader = self._save_model(folder, total)
        model.release()

        say("Reloading the export in transformers, to compare it with predict.")
        difference = self._difference(folder, loader, questions, expected)
        gc.collect()
        if not difference <= TOLERANCE:
            raise LabError(
                f"The temperature and the adapter cannot be folded exactly into {model.name}: reloaded, its "
                f"probabilities differ from predict's by {difference:.2g}, and {TOLERANCE:g} is allowed. "
                "Nothing was written. Use predict with the calibrator, or serve the model as it is and "
                "divide the letters' logits by T."
            )

        exported = Model(model.settings.model_copy(update={"name": str(folder), "revision": None}))
        record = ExportRecord(
            temperature=self.temperature,
            total_temperature=total,
            source_weights=self.calibrator.meant_for.weights,
            source_adapter=self.calibrator.meant_for.adapter,
            tensors=exported.tensors,
            options=len(self.prompt.letter_ids),
        )
        self._own_calibrator(exported, name).save(folder / CALIBRATOR)
        hub_base = model.name if model.commit else None
        card = Card(name, hub_base, self.calibrator, record, self.prompt, loader, difference)
        write_text(folder / CARD, card.text())
        record.save(folder)
        return difference

    def _save_model(self, folder: Path, total_temperature: float) -> str:
        """Merge, fold and save. Returns the name of the transformers class that loads the result."""
        model, adapter = self.opened.model, self.source.adapter
        module, tokenizer = model.module, model.tokenizer
        if adapter:
            merge(module, SavedAdapter(adapter, self.source.scale))
        fold_temperature(module, self.temperature)
        module.generation_config.update(do_sample=True, temperature=1 / total_temperature)
        try:
            with transient_bars():
                module.save_pretrained(folder)
        except SafetensorError as error:  # This is how safetensors reports a full disk.
            raise OSError(str(error)) from error
        tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))
        for name in _COPIED:
            if not (folder / name).exists() and (file := file_of(model.name, model.commit, name)):
                shutil.copyfile(file, folder / name)
        return model.auto_class().__name__

    @torch.no_grad()
    def _difference(
        self, folder: Path, loader: str, questions: Sequence[Question], expected: Sequence[Floats]
    ) -> float:
        """Do as the card's client does, with none of our loading or scoring."""
        model, prompt = self.opened.model, self.prompt
        trust = {"trust_remote_code": model.settings.trust_remote_code}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **trust)
        with transient_bars():
            module = getattr(transformers, loader).from_pretrained(
                folder, device_map=device_map(model.device), **trust
            )
        differences = []
        for question, probs in zip(questions, expected, strict=True):
            text = prompt.text(question.text, question.options)
            ids = tokenizer.encode(text, return_tensors="pt", **prompt.encoding).to(module.device)
            logits = module(input_ids=ids, use_cache=False).logits[0, -1, prompt.letter_ids[: len(probs)]]
            differences.append(np.abs(logits.double().softmax(-1).cpu().numpy() - probs).max())
        return float(np.max(differences))

    def _own_calibrator(self, exported: Model, name: str) -> Calibrator:
        """Make the one that `predict` uses with the export. Its T is 1, and it names no path or question."""
        calibrator = with_folded(self.calibrator, self.temperature)
        meant_for = calibrator.meant_for
        shown = {
            subject: [
                replace(question, id=str(at)) for at, question in enumerate(questions[: meant_for.shots])
            ]
            for subject, questions in meant_for.demonstrations.items()
            if meant_for.shots
        }
        changes = {
            "model": name,
            "weights": exported.weights,
            "adapter": None,
            "adapter_scale": 1.0,
            "tokenizer": exported.tokenizer_digest,
            "instruction": meant_for.task_instruction(),
            "demonstrations": shown,
        }
        return Calibrator(
            method=calibrator.method,
            fits={WHOLE_TASK: calibrator.fits[WHOLE_TASK]},
            meant_for=meant_for.model_copy(update=changes),
            answer_sets=calibrator.answer_sets,
            threshold=calibrator.threshold,
            measured=calibrator.measured,
        )
