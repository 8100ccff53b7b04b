"""Figure styling, SVG rendering and the 2D projection of training rows."""

import base64
import io
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from foldproof.data.arrays import Floats
from foldproof.data.partitions import sample_partition
from foldproof.sampling.diagnostic_sample import DiagnosticSample
from foldproof.sampling.provenance import build_synthetic_rows

INK, MUTED, PALE = "#1c2430", "#5b6675", "#d5dae1"
REAL, SYNTHETIC, SCORED = "#2a62a8", "#c75b12", "#1d7a5a"
_STYLE: Any = {
    "axes.edgecolor": PALE,
    "axes.labelcolor": MUTED,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 10,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "foldproof",
    "text.color": INK,
    "text.parse_math": False,  # a column's name may hold dollar signs
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}
_MAX_BINS = 12
# A bin with fewer rows could disclose an individual row.
MIN_BIN_ROWS = 10


@dataclass
class FigureImage:
    """A rendered figure: its alternative text and its data URL."""

    description: str
    url: str = ""


@contextmanager
def render_figure(image: FigureImage, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of `width` by `height` inches, then store it in `image` as an SVG data URL."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The text stays text, and the reader's browser has the glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height))
        yield figure
        content = io.BytesIO()
        figure.savefig(content, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    image.url = f"data:image/svg+xml;base64,{base64.b64encode(_minify_svg(content.getvalue())).decode()}"


def _minify_svg(svg: bytes) -> bytes:
    """Remove indentation and round coordinates to two decimals, since every run archives its figures."""

    def minify_tag(tag: re.Match[bytes]) -> bytes:
        return re.sub(rb"([1-9]0*\.\d\d)\d+", rb"\1", re.sub(rb"\s+", b" ", tag[0]))

    return re.sub(rb"<[^>]+>", minify_tag, re.sub(rb">\s*\n\s*<", b"><", svg))


def truncate_label(text: str, width: int) -> str:
    """Shorten `text` to `width` average characters. Both ends are kept, since either may distinguish it."""
    characters = "".join(letter if letter.isprintable() else " " for letter in text)
    if sum(map(_estimate_width, characters)) <= width:
        return characters
    start = sum(total_width <= 0.6 * (width - 2) for total_width in accumulate(map(_estimate_width, characters)))
    end = sum(
        total_width <= 0.4 * (width - 2) for total_width in accumulate(map(_estimate_width, reversed(characters)))
    )
    return f"{characters[:start]}…{characters[len(characters) - end :]}"


def make_unique_labels(names: Sequence[str], width: int) -> list[str]:
    """Truncate `names` to `width`, and number those that become identical."""
    labels = [truncate_label(name, width - 4) for name in names]
    return [f"{label} ({number})" if labels.count(label) > 1 else label for number, label in enumerate(labels, 1)]


def _estimate_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or character in "MWmw@%":
        return 1.8
    return 1.3 if character.isupper() else 1.1 if character.isdigit() else 1


@dataclass(frozen=True)
class Projection:
    """2D histograms of the negative, positive and synthetic training rows."""

    title: str
    negatives: Floats  # estimated rows in each bin
    positives: Floats
    synthetic: Floats


def project_sample(sample: DiagnosticSample) -> Projection:
    """Project `sample` onto two principal components, and count its rows per bin."""
    record, neighbor_index, encoded, provenance = (
        sample.record,
        sample.neighbor_index,
        sample.neighbor_index.encoded,
        sample.provenance,
    )
    rows = sample_partition(encoded.training, len(encoded.encoder.features)).filter(y=0)
    synthetic_values = np.concatenate(
        [batch for batch, _ in build_synthetic_rows(provenance, encoded.minority, encoded.encoder)]
    )
    groups = [
        neighbor_index.values_to_points(values, 1).numbers
        for values in (encoded.encoder.to_exact_values(rows), encoded.minority.values, synthetic_values)
    ]
    totals = record.train.rows[0], record.train.positives, sample.fit.synthetic_count
    # Few positives need large bins, or most of them would be in bins too small to show.
    bins = int(np.clip(np.sqrt(record.train.positives / 20), 3, _MAX_BINS))
    counts = [_count_per_bin(points, total, bins) for points, total in zip(_project_to_2d(groups), totals, strict=True)]
    return Projection(sample.title, *counts)


def _project_to_2d(groups: list[Floats]) -> list[Floats]:
    """Project `groups` onto the first two principal components of the real rows, scaled to the range 0 to 1.

    Both classes have the same weight.
    """
    groups = [np.pad(np.clip(points, -6, 6), ((0, 0), (0, 1))) for points in groups]
    real = np.concatenate([points[np.linspace(0, len(points) - 1, 2_000).astype(int)] for points in groups[:2]])
    center = real.mean(axis=0)
    axes = np.linalg.eigh((real - center).T @ (real - center))[1][:, :-3:-1]
    low, high = np.quantile((real - center) @ axes, [0.01, 0.99], axis=0)
    return [np.clip(((points - center) @ axes - low) / np.maximum(high - low, 1e-9), 0, 1) for points in groups]


def _count_per_bin(points: Floats, total: int, bins: int) -> Floats:
    counts = np.histogram2d(points[:, 0], points[:, 1], bins, [[0, 1], [0, 1]])[0]
    return np.asarray(np.where(counts >= MIN_BIN_ROWS, counts * total / len(points), 0))
