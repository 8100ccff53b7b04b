"""The lineage and timeline diagrams, and the set of figures of one version."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.patches import FancyBboxPatch, Patch

from foldproof.exceptions import format_count
from foldproof.modeling.scoring import Predictions, Scorer
from foldproof.reporting import charts
from foldproof.reporting.canvas import (
    INK,
    MUTED,
    PALE,
    REAL,
    SCORED,
    SYNTHETIC,
    FigureImage,
    Projection,
    project_sample,
    render_figure,
    truncate_label,
)
from foldproof.reporting.statements import has_censoring
from foldproof.reporting.summary import count_immature_rows
from foldproof.sampling.diagnostic_sample import DiagnosticSample
from foldproof.schemas.base import TEST_SPLIT, Window
from foldproof.schemas.fits import ClassCounts
from foldproof.schemas.manifest import Manifest
from foldproof.storage.objects import ObjectStore


def plot_lineage(manifest: Manifest) -> FigureImage:
    """Draw the flow of real and synthetic rows from the source files to training and evaluation."""
    evaluated, days = manifest.evaluated, manifest.days
    train, test, synthetic_count = evaluated.train, evaluated.holdout, evaluated.fit.synthetic_count
    immature_count, duplicate_count = count_immature_rows(manifest), sum(day.duplicate_count for day in days)
    source_count = sum(day.distinct_count + day.duplicate_count for day in days)
    file_count = len({identity for day in days for identity in day.sources})
    validation_count = sum(fold.holdout.total for fold in manifest.folds)
    trial_synthetic_count = sum(trial.synthetic_count for fold in manifest.folds for trial in fold.trials)
    removed_count, imputed_count = evaluated.fit.removed_count, evaluated.imputed_count
    is_censored, fold_imputed_count = has_censoring(manifest), sum(fold.imputed_count for fold in manifest.folds)
    image = FigureImage(
        f"{source_count:,} rows from {format_count(file_count, 'file')}. "
        f"{train.total - removed_count:,} real and {synthetic_count:,} synthetic rows train the model; "
        f"{test.total:,} real and no synthetic rows evaluate it. Labels not yet mature: {immature_count:,}."
    )
    if is_censored:
        image.description += f" Imputed labels: {imputed_count:,} in training, and none in evaluation."
    with render_figure(image, 6.6, 7.6 if is_censored else 6.3) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 100), ylim=(0, 100))
        axes.set_axis_off()

        def draw_box(x: float, y: float, title: str, detail: str, color: str, width: float = 29) -> None:
            shape = FancyBboxPatch((x - width / 2, y - 4), width, 8, "round,pad=0.4", fc="white", ec=color, lw=1.4)
            axes.add_patch(shape)
            axes.text(
                x, y + (2.3 if "\n" in detail else 1.6), title, ha="center", va="center", weight="bold", color=color
            )
            axes.text(x, y - (1.4 if "\n" in detail else 1.9), detail, ha="center", va="center", size=8.5, color=MUTED)

        def draw_edge(
            start: tuple[float, float], end: tuple[float, float], real: int | None, synthetic: int = 0
        ) -> None:
            arrow = {"arrowstyle": "-|>", "color": MUTED, "lw": 1.2, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", end, start, arrowprops=arrow)
            if real is not None:
                x, y = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2 + 0.5
                background = {"fc": "white", "ec": "none", "pad": 1}
                counts = {"real": real, "synthetic": synthetic} | ({"imputed": 0} if is_censored else {})
                offsets = (2.4, 0.2, -2) if is_censored else (1.3, -1.4)
                for (kind, count), offset in zip(counts.items(), offsets, strict=True):
                    style = {"color": SYNTHETIC, "weight": "bold"} if count else {"color": MUTED}
                    style = {"color": INK} if kind == "real" else style
                    text = f"{count:,} {kind}"
                    axes.text(x, y + offset, text, style, ha="center", va="center", size=9.5, bbox=background)

        def describe_labels(counts: ClassCounts) -> str:
            censoring = f"\n{counts.control:,} control; {counts.censored:,} censored" if is_censored else ""
            return f"{counts.positives:,} positives{censoring}"

        draw_box(50, 95, format_count(file_count, "source file"), "each identified by its SHA-256", INK, 95)
        draw_edge((50, 90.6), (50, 79.4), source_count)
        draw_box(
            50,
            75,
            f"{len(days):,} days",
            f"{source_count - immature_count - duplicate_count:,} mature rows; "
            f"{immature_count:,} immature; {duplicate_count:,} duplicates",
            INK,
            95,
        )
        draw_edge((17, 70.6), (17, 59.4), sum(fold.train.total for fold in manifest.folds) + validation_count)
        draw_box(
            17,
            55,
            format_count(len(manifest.folds), "fold"),
            f"{trial_synthetic_count:,} synthetic in training"
            + (f"\n{fold_imputed_count:,} imputed in training" if is_censored else ""),
            REAL,
        )
        draw_edge((17, 50.6), (17, 39.4), validation_count)
        draw_box(17, 35, "Validation", f"of {format_count(len(manifest.folds[-1].trials), 'candidate')}", SCORED)
        draw_edge((31.9, 35), (35.1, 35), None)
        draw_edge((50, 70.6), (50, 59.4), train.total)
        draw_box(50, 55, "Training rows", describe_labels(train), REAL)
        draw_edge((50, 50.6), (50, 39.4), train.total)
        draw_box(50, 35, "Oversampling", truncate_label(evaluated.fit.candidate.name, 28), SYNTHETIC)
        draw_edge((50, 30.6), (50, 14.4), train.total - removed_count, synthetic_count)
        if imputed_count:
            # Samplers never use an imputed row, so this edge bypasses the oversampling box.
            axes.plot((62, 62, 69, 69, 62), (50.6, 48, 48, 18, 18), color=MUTED, lw=1.2)
            draw_edge((62, 18), (62, 14.4), None)
            label_style = {"color": SYNTHETIC, "weight": "bold", "ha": "center", "va": "center", "size": 9.5}
            axes.text(69, 43.5, f"{imputed_count:,} imputed", label_style, bbox={"fc": "white", "ec": "none", "pad": 1})
        draw_box(50, 10, "Evaluated model" if manifest.refit else "Model", manifest.evaluated_model_sha256[:16], INK)
        draw_edge((83, 70.6), (83, 59.4), test.total)
        draw_box(83, 55, "Test rows", describe_labels(test), SCORED)
        draw_edge((83, 50.6), (83, 14.4), test.total)
        draw_edge((64.9, 10), (68.1, 10), None)
        result = f"avg. precision {evaluated.scores.average_precision:.3f}" if evaluated.scores else "unscored"
        draw_box(83, 10, "Evaluation", result, SCORED)
    return image


def plot_timeline(manifest: Manifest) -> FigureImage:
    """Draw the training, label delay and holdout windows of each split."""
    splits = sorted(
        (fold.split for fold in (*manifest.skipped, *manifest.folds)), key=lambda split: split.holdout.first
    )
    splits = [*splits[-12:], manifest.evaluated.split]
    if manifest.refit:
        splits.append(manifest.refit.split)
    skipped = {fold.split.name for fold in manifest.skipped}
    image = FigureImage(
        " ".join(f"{split.name}: trained on {split.train}, evaluated on {split.holdout}." for split in splits)
    )
    height = 1.2 + 0.36 * len(splits)
    with render_figure(image, 6.6, height) as figure:
        axes = figure.add_axes((0.2, 0.5 / height, 0.76, 1 - 0.95 / height))
        one_day = timedelta(1)
        for row, split in enumerate(splits):
            gap = Window(first=split.train.last + one_day, last=split.holdout.first - one_day)
            label_window = Window(first=split.holdout.last + one_day, last=split.label_cutoff)
            for window, color in ((split.train, REAL), (gap, PALE), (split.holdout, SCORED), (label_window, PALE)):
                if window.length:
                    opacity = 0.3 if split.name in skipped else 1
                    axes.barh(row, window.length, 0.6, date2num(window.first), color=color, alpha=opacity)
        names = [f"{split.name} (skipped)" if split.name in skipped else split.name for split in splits]
        axes.set_yticks(range(len(splits)), ["evaluated model" if name == TEST_SPLIT else name for name in names])
        axes.invert_yaxis()
        as_of = axes.axvline(date2num(manifest.as_of + one_day), color=INK, lw=1, ls=":", label="as-of")
        locator = AutoDateLocator(maxticks=7, minticks=3)
        axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
        handles = [
            Patch(color=color, label=text)
            for color, text in ((REAL, "training"), (PALE, "label delay"), (SCORED, "holdout"))
        ]
        figure.legend(handles=[*handles, as_of], ncols=4, loc="upper center")
    return image


@dataclass(frozen=True)
class ReportFigures:
    """The figures of one version, by name."""

    by_name: Mapping[str, FigureImage]
    projection: Projection | None = None

    def list_main_figures(self) -> list[FigureImage]:
        """List the figures that accompany a run's summary."""
        return [self.by_name[name] for name in ("lineage", "timeline", "candidates", "curve") if name in self.by_name]


def draw_figures(manifest: Manifest, diagnostic_sample: DiagnosticSample | None, objects: ObjectStore) -> ReportFigures:
    """Draw all figures of a version's report."""
    images = {
        "lineage": plot_lineage(manifest),
        "timeline": plot_timeline(manifest),
        "candidates": charts.plot_candidates(manifest),
        "importance": charts.plot_importance(Scorer.load_deployed(manifest, objects).get_importances()),
    }
    projection = project_sample(diagnostic_sample) if diagnostic_sample else None
    if projection:
        images["projection"] = charts.plot_oversampling(projection)
    if manifest.evaluated.scores:
        predictions = Predictions.from_frame(objects.read_frame(manifest.evaluated.predictions))
        images["curve"] = charts.plot_precision_recall(manifest, predictions)
        images["calibration"] = charts.plot_calibration(manifest, predictions)
    return ReportFigures(images, projection)
