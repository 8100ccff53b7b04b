"""Stored metrics, and the selection and promotion decisions that follow from them."""

from statistics import fmean
from typing import Annotated

from pydantic import Field

from foldproof.schemas.base import Record, Sha256
from foldproof.schemas.fits import Candidate

UNREACHABLE_THRESHOLD = 2.0  # a threshold that no score reaches


class Interval(Record):
    """An estimate with its confidence interval, at the protocol's confidence level."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class ConfusionMatrix(Record):
    """The counts of a binary confusion matrix. With row weights, each is a total weight."""

    true_positives: Annotated[int | float, Field(alias="hits")]
    false_positives: Annotated[int | float, Field(alias="false_alarms")]
    false_negatives: Annotated[int | float, Field(alias="misses")]
    true_negatives: Annotated[int | float, Field(alias="correct_passes")]

    @property
    def alert_count(self) -> float:
        """The number of predicted positives."""
        return self.true_positives + self.false_positives

    @property
    def precision(self) -> float:
        """The fraction of alerts that are true positives, or 0 without alerts."""
        return self.true_positives / (self.alert_count or 1)

    @property
    def recall(self) -> float:
        """The fraction of positives that raised an alert, or 0 without positives."""
        return self.true_positives / (self.true_positives + self.false_negatives or 1)


class AlertCounts(Record):
    """Confusion matrices of the alert columns that `predict` returns."""

    overall: ConfusionMatrix  # `alert` against a label of any rare class; each row counts once
    by_class: list[ConfusionMatrix]  # `alert_<class>` against that class, for every rare class, even one without rows


class Calibration(Record):
    """The Platt scaling parameters and the alert threshold of one rare class."""

    slope: float
    intercept: float
    threshold: float

    @property
    def never_alerts(self) -> bool:
        """Whether the threshold is above every possible score."""
        return self.threshold > 1


class ClassMetrics(Record):
    """The metrics of one rare class against all other classes."""

    average_precision: float
    roc_auc: float
    brier: float
    mean_score: float
    confusion: ConfusionMatrix


class Metrics(Record):
    """The metrics of each rare class, and their macro averages."""

    classes: list[ClassMetrics | None]  # for each rare class; None where it does not occur

    @property
    def average_precision(self) -> float:
        """The mean average precision of the rare classes that occur."""
        return fmean(scores.average_precision for scores in self.classes if scores)

    @property
    def roc_auc(self) -> float:
        """The mean ROC AUC of the rare classes that occur."""
        return fmean(scores.roc_auc for scores in self.classes if scores)


class UnrepresentedRows(Record):
    """The censored test rows that no control group represents."""

    row_count: int
    weight: float
    alert_weight: float  # of those on which the evaluated model alerts
    hides_metrics: bool  # whether they are so many that the test metrics are unknown


class EvaluationResults(Record):
    """The metrics of a model on the test rows."""

    scores: Metrics | None  # None marks the version as unscored
    intervals: dict[str, Interval]
    cost_metrics: Annotated[dict[str, Interval], Field(alias="stakes")]  # under an alert budget, and in money
    alerts: AlertCounts | None = None  # None unless the protocol has `row_level_alerts`, and if `is_censored`
    unrepresented: UnrepresentedRows | None = None

    @property
    def is_censored(self) -> bool:
        """Whether the version is unscored because censored rows hide its metrics."""
        return bool(self.unrepresented and self.unrepresented.hides_metrics)

    def summarize_alerts(self) -> dict[str, float]:
        """Return the overall alert counts of a scored version under their JSON keys."""
        if not (self.scores and self.alerts):
            return {}
        return {
            "alert_count": self.alerts.overall.alert_count,
            "true_positive_count": self.alerts.overall.true_positives,
        }


class CandidateResult(Record):
    """The metrics and calibrations of a candidate on the out-of-fold predictions."""

    candidate: Candidate
    trees: int
    per_fold: list[float | None]
    scores: Metrics
    calibrations: list[Calibration]
    alerts: AlertCounts | None = None  # None unless the protocol has `row_level_alerts`

    @property
    def display_name(self) -> str:
        """The candidate's name for readers, with "no oversampling" instead of the strategy `none`."""
        name = self.candidate.name
        return f"no oversampling{name.removeprefix('none')}" if self.candidate.strategy == "none" else name


class OversamplingGain(Record):
    """The out-of-fold gain of the best oversampling candidate over no oversampling."""

    candidate: str
    gain: Interval


class SamplerGain(Record):
    """The gain of the best oversampling candidate, if it is ahead of the best one that does not oversample."""

    candidate: str
    baseline: Annotated[str, Field(alias="over")]
    gain: Interval

    @property
    def is_significant(self) -> bool:
        """Whether the gain's confidence interval is above 0."""
        return self.gain.low > 0


class HistoryGain(Record):
    """The out-of-fold gain from history features, between the best candidate without them and its strategy's best."""

    candidate: str
    baseline: Annotated[str, Field(alias="over")]
    gain: Interval


class EliminatedCandidate(Record):
    """A candidate that the screening round eliminated, with its metrics on that round's folds."""

    result: Annotated[CandidateResult, Field(alias="contender")]
    baseline: Annotated[str, Field(alias="against")]
    gain: Interval  # over `baseline`


class SkippedCandidate(Record):
    """A candidate that was not fitted, because the screening round eliminated its sampler at a lower ratio."""

    candidate: Candidate
    eliminated_by: Annotated[str, Field(alias="like")]


class ScreeningRound(Record):
    """The result of the first round of racing, in which candidates are fitted on the newest `folds` only."""

    folds: int
    eliminated: Annotated[list[EliminatedCandidate], Field(alias="losers")]
    skipped: Annotated[list[SkippedCandidate], Field(alias="spared")] = []  # noqa: RUF012
    oversampling_gain: Annotated[OversamplingGain | None, Field(alias="benefit")]
    history: HistoryGain | None

    def is_eliminated(self, candidate: Candidate) -> bool:
        """Return whether this round eliminated `candidate`."""
        return any(eliminated.result.candidate == candidate for eliminated in self.eliminated)


class Selection(Record):
    """The results of all candidates, and which one was selected."""

    results: Annotated[list[CandidateResult], Field(alias="contenders")]  # of those fitted on every fold
    screening: Annotated[ScreeningRound | None, Field(alias="heat")] = None
    best_index: Annotated[int, Field(alias="best")]  # into `all_results`
    oversampling_gain: Annotated[OversamplingGain | None, Field(alias="benefit")]
    sampler_gain: Annotated[SamplerGain | None, Field(alias="lead")] = None
    history: HistoryGain | None = None
    matrices: list[Sha256]  # for each fold, the digest of the scored matrix

    @property
    def eliminated(self) -> list[EliminatedCandidate]:
        """The candidates that racing eliminated."""
        return self.screening.eliminated if self.screening else []

    @property
    def skipped(self) -> list[SkippedCandidate]:
        """The candidates that racing skipped without fitting them."""
        return self.screening.skipped if self.screening else []

    @property
    def all_results(self) -> list[CandidateResult]:
        """The results of the candidates that were fitted on every fold, then those of the eliminated ones."""
        return [*self.results, *(eliminated.result for eliminated in self.eliminated)]

    @property
    def winner(self) -> CandidateResult:
        """The result of the selected candidate."""
        return self.all_results[self.best_index]

    def rank_results(self) -> list[int]:
        """Return the indexes into `all_results`, best first. A tie goes to the simpler candidate.

        Samplers without a significant gain follow the eligible candidates, and eliminated candidates come last.
        """
        results = self.all_results

        def get_sort_key(index: int) -> tuple[bool, bool, float]:
            is_finalist, result = index < len(self.results), results[index]
            return is_finalist, self._is_eligible(result.candidate), result.scores.average_precision

        return sorted(range(len(results)), key=get_sort_key, reverse=True)

    def _is_eligible(self, candidate: Candidate) -> bool:
        if self.sampler_gain is None or not candidate.oversamples:
            return True
        return self.sampler_gain.is_significant and candidate.name == self.sampler_gain.candidate


class CensoredComparison(Record):
    """The evidence of a comparison whose test rows include many censored rows that no control group represents."""

    censored_count: int
    uncensored_gain: Interval  # on the labeled rows alone, which favor the model that differs more from the blocker
    # With the censored rows presumed positive, which favors the other model.
    presumed_average_precision: float
    presumed_gain: Interval
    demoted_fraction: float  # see `CensoringParams`


class Comparison(Record):
    """The score of the champion, or of a previous champion, on the challenger's test rows."""

    champion: str
    average_precision: float
    gain: Interval  # the challenger's average precision minus the champion's
    # If set, `average_precision` is of the labeled rows, and the interval of `gain` also spans the unknown outcomes.
    censoring: CensoredComparison | None = None

    @property
    def measured_gain(self) -> Interval:
        """The gain on the rows that `average_precision` is of."""
        return self.censoring.uncensored_gain if self.censoring else self.gain


class PromotionDecision(Record):
    """Whether a version was promoted, why, and the comparisons behind that decision."""

    promoted: bool
    reason: Annotated[str, Field(alias="why")]
    comparison: Comparison | None
    champion_corrupt: Annotated[bool, Field(alias="champion_damaged")] = False  # which prevented the comparison
    champion_lacks_column: bool = False  # which also prevents it
    # The comparison with the reference model: the previous champion that no successor has significantly beaten.
    reference: Annotated[Comparison | None, Field(alias="anchor")] = None
    # If true, the reference model and the comparisons of previous runs were omitted.
    history_corrupt: Annotated[bool, Field(alias="past_damaged")] = False

    def list_comparisons(self) -> list[Comparison]:
        """List the comparisons with the champion and the reference model, where they exist."""
        return [comparison for comparison in (self.comparison, self.reference) if comparison]


class Segment(Record):
    """The metrics of the rows that have one value in a segment column."""

    value: str | None  # None for the rows in which the value is missing
    rows: int
    positives: int
    average_precision: Interval | None  # None where all rows are of one class
    alert_rate: Interval


class SegmentBreakdown(Record):
    """The segments of one column."""

    column: str
    segments: list[Segment]  # the largest first
    other_rows: int  # in groups that are too small to show, or beyond the largest


class SegmentResults(Record):
    """The breakdowns of all segment columns, on the test rows and in production."""

    test: list[SegmentBreakdown]
    # On the rows of the headline figure of production performance.
    production: Annotated[list[SegmentBreakdown], Field(alias="forward")]
