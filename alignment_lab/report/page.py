"""report.html: the tables and figures in one file that needs no network."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from alignment_lab.report.cautions import block_cautions, study_cautions
from alignment_lab.report.layout import HEADINGS, Block
from alignment_lab.report.table import LEGEND, cells


def html_page(blocks: Sequence[Block], figures: Sequence[Path]) -> str:
    sections = [
        {
            "title": block.title,
            "image": b64encode(figure.read_bytes()).decode(),
            "cells": list(cells(block)),
            "cautions": block_cautions(block),
        }
        for block, figure in zip(blocks, figures, strict=True)
    ]
    models = dict.fromkeys(
        line.first.get("family") or line.first["model"] for b in blocks for line in b.lines
    )
    environment = Environment(loader=PackageLoader("alignment_lab.report", "."), autoescape=True)
    return environment.get_template("page.html.jinja").render(
        models=", ".join(models),
        cautions=study_cautions(blocks),
        sections=sections,
        headings=HEADINGS.values(),
        legend=LEGEND,
    )
