"""Score foldproof's defaults under the Fraud Detection Handbook's protocol, which the example's config reproduces."""

import tempfile
from itertools import product
from pathlib import Path

import tomli_w
from inputs import load_example_settings
from sklearn.metrics import average_precision_score, roc_auc_score

import foldproof
from foldproof.archive.reader import open_archive
from foldproof.audit.lineage import build_lineage_tables
from foldproof.audit.version import ArchivedVersion
from foldproof.data.cache import PartitionCache


def main() -> None:
    """Print the test scores for each feature set and training window."""
    print("| features | training | winner | test rows | frauds | ROC AUC | average precision | card precision@100 |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    published = None
    for raw, train in product((True, False), ("7d", "90d")):
        with tempfile.TemporaryDirectory() as directory:
            settings = load_example_settings("handbook", Path(directory), raw)
            settings["split"]["train"] = train
            if train != "7d":
                # Known cards count from the first training day, so a longer window would leave out other rows.
                del settings["evaluation"]
            (Path(directory) / "foldproof.toml").write_text(tomli_w.dumps(settings))
            outcome = foldproof.run(directory, "2018-08-21")
            scored = build_lineage_tables(
                ArchivedVersion(outcome.manifest, PartitionCache(open_archive(directory).objects))
            )["predictions"]
        published = scored.select("row_id") if published is None else published
        y, score = scored.join(published, on="row_id")["label", "score"]
        top_k_precision = outcome.manifest.evaluated.cost_metrics.get("top_k_precision")
        print(
            f"| {'[history]' if raw else 'hand-made'} | {train} | {outcome.as_json()['candidate']} "
            f"| {len(y):,} | {y.sum()} | {roc_auc_score(y, score):.3f} "
            f"| {average_precision_score(y, score):.3f} "
            f"| {f'{top_k_precision.value:.3f}' if top_k_precision else '-'} |"
        )


if __name__ == "__main__":
    main()
