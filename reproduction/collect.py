"""Copy a run's results with no question text in them, so that they can be published."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import yaml
from xxhash import xxh32_hexdigest

from alignment_lab import Calibrator, Predictions
from alignment_lab.storage import write_text

RECORDS = ("run.json", "results.json", "rows.json")


def without_text(predictions: Predictions) -> Predictions:
    """Replace the text by digests, so that `compare` still sees which questions and prompts are alike."""

    def digest(text: str | list[str]) -> str | list[object]:
        return xxh32_hexdigest(text.encode()) if isinstance(text, str) else list(map(digest, text))

    table = predictions.table
    if all(re.fullmatch("[0-9a-f]{8}", prompt) for prompt in table["prompt"].to_pylist()):
        return predictions  # A digest of a digest would no longer pair with the others.
    for name in ("question", "prompt", "options"):
        field = table.schema.field(name)
        digests = pa.array(map(digest, table[name].to_pylist()), field.type)
        table = table.set_column(table.schema.get_field_index(name), field, digests)
    return replace(predictions, table=table)


def without_demonstrations(calibrator: Calibrator) -> Calibrator:
    """Remove the demonstrations, and also the weights' digest so that `predict` refuses the copy."""
    meant_for = calibrator.meant_for.model_copy(update={"demonstrations": {}, "weights": ""})
    return calibrator.model_copy(update={"meant_for": meant_for})


def collect(run: Path, out: Path, model: str = "") -> None:
    """Copy a run, or with `model`, such as "sft-format/seed-0", only that model's rows and predictions.

    An absolute path to MMLU becomes MMLU_DIR. A relative one stays, as it may be `mmlu`.
    """
    recipe = run / "recipe.yaml"
    data = yaml.safe_load(recipe.read_text())["eval"]["data"].get("mmlu", "") if recipe.is_file() else ""
    private = data if Path(data).is_absolute() else "MMLU_DIR"
    of_model = [run / "run.json", *run.glob(f"rows/{model}/*"), *run.glob(f"predictions/{model}/**/*")]
    for path in of_model if model else run.rglob("*"):
        place = path.relative_to(run)
        if "earlier" in place.parts:
            continue
        if path.name in RECORDS:
            write_text(out / place, path.read_text().replace(private, "MMLU_DIR"))
        elif path.parent.name == "calibrators":
            without_demonstrations(Calibrator.load(path)).save(out / place)
        elif path.suffix == ".parquet" and path.parent.suffix != ".parts":
            without_text(Predictions.load(path)).save(out / place)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    collect(**vars(parser.parse_args()))
