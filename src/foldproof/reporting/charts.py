"""Charts of the candidates and the test results. Each point aggregates at least ten rows, or lies on a curve."""

from collections.abc import Mapping, Sequence
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.lines import Line2D

from foldproof.data.arrays import Floats
from foldproof.data.weights import select_weights
from foldproof.modeling.metrics import RankCounts
from foldproof.modeling.scoring import Predictions
from foldproof.reporting.canvas import (
    INK,
    MIN_BIN_ROWS,
    MUTED,
    PALE,
    REAL,
    SCORED,
    SYNTHETIC,
    FigureImage,
    Projection,
    make_unique_labels,
    render_figure,
)
from foldproof.schemas.manifest import Manifest
from foldproof.schemas.metrics import ClassMetrics

_CLASS_COLORS = (SCORED, REAL, SYNTHETIC, "#7b4fa3", "#a3324f", "#7a6a12")
_CLASS_LINES = (
    "-",
    "--",
    "-.",
    (0, (1, 1)),
    (0, (6, 1)),
    (0, (2, 3)),
    (0, (4, 1, 1, 1, 1, 1)),
    (0, (8, 3)),
    (0, (1, 3)),
)
_MAX_CANDIDATES = 24
_MAX_FEATURES = 12


def plot_candidates(manifest: Manifest) -> FigureImage:
    """Plot the average precision of each candidate, per fold and pooled."""
    choice = manifest.choice
    ranked = sorted(choice.all_results, key=lambda entry: (-len(entry.per_fold), -entry.scores.average_precision))
    shown = ranked[:_MAX_CANDIDATES]
    scope = f"the best {len(shown)} candidates" if len(shown) < len(choice.all_results) else "each candidate"
    image = FigureImage(f"Average precision of {scope}, on each fold and on all validation rows together.")
    height = 1.1 + 0.44 * len(shown)
    with render_figure(image, 6.6, height) as figure:
        axes = figure.add_axes((0.03, 0.55 / height, 0.93, 1 - 0.95 / height), xlabel="average precision")
        names = make_unique_labels([result.candidate.name for result in shown], 66)
        for row, result in enumerate(shown):
            finished = result in choice.results
            suffix = " (selected)" if result is choice.winner else "" if finished else " (eliminated)"
            _draw_row_label(axes, row, names[row] + suffix)
            folds = [score for score in result.per_fold if score is not None]
            axes.plot(folds, [row] * len(folds), "o-", color=PALE, mec=MUTED, mfc="white", ms=5)
            if finished:
                color = SYNTHETIC if result.candidate.oversamples else REAL
                axes.plot(result.scores.average_precision, row, "D", color=color, ms=7)
        axes.set(yticks=[], ylim=(len(shown) - 0.6, -0.7))
        axes.locator_params("x", nbins=6)
        handles = [
            Line2D([], [], ls="", marker="o", mec=MUTED, mfc="white", label="one fold"),
            Line2D([], [], ls="", marker="D", color=REAL, label="pooled"),
        ]
        if any(result.candidate.oversamples for result in choice.results):
            handles.append(Line2D([], [], ls="", marker="D", color=SYNTHETIC, label="pooled, oversampled"))
        figure.legend(handles=handles, ncols=3, loc="upper center")
    return image


def plot_oversampling(projection: Projection) -> FigureImage:
    """Plot the projected training rows before and after oversampling."""
    image = FigureImage(f"Training rows before and after {projection.title}, binned in two dimensions.")
    after = projection.positives + projection.synthetic
    unit = (200 / len(after)) ** 2 / max(after.max(), 1)
    with render_figure(image, 6.6, 3.7) as figure:
        for left, title in ((0.02, "Before"), (0.52, "After")):
            axes = figure.add_axes((left, 0.11, 0.46, 0.81), title=title, xticks=[], yticks=[])
            axes.spines[:].set_visible(True)
            shade = np.log1p(projection.negatives.T)
            darkest = 3 * max(shade.max(), 1)
            axes.imshow(shade, "Greys", vmin=0, vmax=darkest, origin="lower", aspect="auto", interpolation="none")
            if title == "After":
                _draw_circles(axes, unit * after * (projection.synthetic > 0), color=SYNTHETIC, alpha=0.75)
            _draw_circles(axes, np.maximum(unit * projection.positives, 9) * (projection.positives > 0), color=REAL)
        legend_entries = (
            ("s", PALE, "real negatives"),
            ("o", REAL, "real positives"),
            ("o", SYNTHETIC, "synthetic positives"),
        )
        handles = [
            Line2D([], [], ls="", marker=marker, color=color, label=text) for marker, color, text in legend_entries
        ]
        figure.legend(handles=handles, ncols=3, loc="lower center")
    return image


def _draw_circles(axes: Axes, areas: Floats, **style: Any) -> None:
    """Draw a circle for each of `areas`, with integer diameters so that the SVG can reuse outlines."""
    diameters = np.sqrt(areas).round()
    for diameter in np.unique(diameters[diameters > 0]):
        axes.plot(*np.nonzero(diameters == diameter), "o", ms=diameter, mew=0, **style)


def plot_precision_recall(manifest: Manifest, predictions: Predictions) -> FigureImage:
    """Plot the precision-recall curve of each rare class on the test rows."""
    image = FigureImage(
        "Precision against recall on the test rows, with the alert threshold and the random baseline marked."
    )
    plotted_classes = _list_plotted_classes(manifest)
    names = (
        make_unique_labels(manifest.classes.names, 46) if manifest.classes.is_multiclass else ["", "evaluated model"]
    )
    legend_height = 0.21 * (len(plotted_classes) + 2)  # inches, for the legend
    with render_figure(image, 4.2, 3.6 + legend_height) as figure:
        bounds = 0.16, (0.54 + legend_height) / (3.6 + legend_height), 0.8, 2.7 / (3.6 + legend_height)
        axes = figure.add_axes(bounds, xlim=(0, 1), ylim=(0, 1.02), title="Precision and recall")
        axes.set(xlabel="recall", ylabel="precision")
        handles = []
        for label, style, scores in plotted_classes:
            y_true = predictions.y == label
            precisions, recalls = RankCounts.from_scores(
                y_true, predictions.scores[:, label - 1], weights=predictions.weights
            ).compute_precision_recall()
            precision, recall = precisions[0], recalls[0]
            indices = np.unique(np.linspace(0, len(recall) - 1, 200).astype(int))
            handles += axes.step([0, *recall[indices]], [precision[0], *precision[indices]], where="pre", **style)
            if not manifest.choice.winner.calibrations[label - 1].never_alerts:
                axes.plot(scores.confusion.recall, scores.confusion.precision, "o", color=INK)
            axes.axhline(np.average(y_true, weights=predictions.weights), color=MUTED, lw=1, ls=":")
        handles += [Line2D([], [], ls="", marker="o", color=INK), Line2D([], [], color=MUTED, lw=1, ls=":")]
        # The leading space keeps matplotlib from hiding a label that starts with an underscore.
        texts = [*(f" {names[plotted.label]}" for plotted in plotted_classes), " threshold", " random baseline"]
        figure.legend(handles, texts, fontsize=9, loc="lower left")
    return image


def plot_calibration(manifest: Manifest, predictions: Predictions) -> FigureImage:
    """Plot the calibration curve of each rare class on the test rows."""
    image = FigureImage("The fraction of positives against the mean score, in bins of test rows of similar score.")
    with render_figure(image, 4.2, 3.6) as figure:
        axes = figure.add_axes(
            (0.18, 0.15, 0.76, 0.75), title="Calibration", xlabel="mean score", ylabel="fraction of positives"
        )
        axis_limit = 1e-3
        for label, style, _ in _list_plotted_classes(manifest):
            order = np.argsort(-predictions.scores[:, label - 1], kind="stable")
            # Bin sizes double as scores fall, since the alerts are among the few high scores.
            first_size = max(2 * MIN_BIN_ROWS, int((predictions.y == label).sum()) // 8)
            groups = np.split(
                order, [cut for n in range(1, 40) if (cut := first_size * (2**n - 1)) <= len(order) - first_size]
            )
            pairs = np.column_stack([predictions.scores[:, label - 1], predictions.y == label])
            points = np.array(
                [
                    np.average(pairs[group], axis=0, weights=select_weights(predictions.weights, group))
                    for group in groups
                ]
            )
            if len(order) >= MIN_BIN_ROWS:
                axes.plot(*points.T, marker="o", ms=5, clip_on=False, **style)
                axis_limit = max(axis_limit, points.max())
        axes.plot([0, 1], [0, 1], color=MUTED, lw=1, ls=":", label="perfect")
        axes.set(xlim=(0, min(1, 1.1 * axis_limit)), ylim=(0, min(1, 1.1 * axis_limit)))
        axes.locator_params(nbins=5)
        axes.legend(fontsize=9, loc="upper left")
    return image


def plot_importance(gains: Mapping[str, float]) -> FigureImage:
    """Plot the features with the largest `gains`, as fractions of the total gain."""
    total = sum(gains.values()) or 1
    shown = sorted(gains.items(), key=lambda pair: -pair[1])[:_MAX_FEATURES]
    image = FigureImage("Feature importance: " + ", ".join(f"{name} {gain / total:.0%}" for name, gain in shown))
    height = 0.2 + 0.42 * len(shown)
    with render_figure(image, 6.6, height) as figure:
        axes = figure.add_axes((0.03, 0.02, 0.89, 0.96), xticks=[], yticks=[], ylim=(len(shown) - 0.7, -0.7))
        bars = axes.barh(range(len(shown)), [gain / total for _, gain in shown], 0.3, color=REAL)
        axes.bar_label(bars, fmt="{:.0%}", padding=3, size=9)
        for row, name in enumerate(make_unique_labels([name for name, _ in shown], 80)):
            _draw_row_label(axes, row, name)
        axes.spines["bottom"].set_visible(False)
    return image


def plot_scores_over_time(manifests: Sequence[Manifest], waived_versions: set[str]) -> FigureImage:
    """Plot each version's test average precision by as-of date, marking the `waived_versions`."""
    image = FigureImage(
        "Average precision on the test window for each version, with the random baseline and waived guards marked."
    )
    scored = [(manifest, manifest.evaluated.scores) for manifest in manifests if manifest.evaluated.scores]
    days = date2num([manifest.as_of for manifest, _ in scored])
    values = np.array([scores.average_precision for _, scores in scored])
    is_waived = np.array([manifest.version in waived_versions for manifest, _ in scored], np.bool_)
    with render_figure(image, 6.6, 2.9) as figure:
        axes = figure.add_axes((0.11, 0.18, 0.86, 0.68), xlabel="as-of", ylabel="average precision")
        axes.plot(days, values, "o-", color=PALE, mec=MUTED, mfc="white", ms=5, label="version")
        if is_waived.any():
            axes.plot(days[is_waived], values[is_waived], "X", color=SYNTHETIC, ms=8, label="guard waived")
        axes.plot(
            days,
            [manifest.evaluated.baseline_average_precision for manifest, _ in scored],
            ":_",
            color=MUTED,
            label="random baseline",
        )
        axes.set(ylim=(0, min(1.02, 1.25 * values.max())), xlim=(days.min() - 2, days.max() + 2))
        locator = AutoDateLocator(maxticks=7, minticks=3)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
        figure.legend(ncols=3, loc="upper center")
    return image


class _PlottedClass(NamedTuple):
    label: int
    style: dict[str, Any]
    scores: ClassMetrics


def _list_plotted_classes(manifest: Manifest) -> list[_PlottedClass]:
    """List the rare classes that have test metrics, each with a distinct line style."""
    classes = manifest.evaluated.scores.classes if manifest.evaluated.scores else []
    scored = [(label, scores) for label, scores in enumerate(classes, 1) if scores]
    styles = cycle({"ls": line, "color": color} for line, color in product(_CLASS_LINES, _CLASS_COLORS))
    return [_PlottedClass(label, next(styles), scores) for label, scores in scored]


def _draw_row_label(axes: Axes, row: int, name: str) -> None:
    """Draw `name` above `row`, where it can use the figure's full width."""
    axes.text(0.008, row - 0.24, name, size=9.5, transform=axes.get_yaxis_transform())
