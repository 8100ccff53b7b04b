"""Time the commands on the demo's archive, with 3 versions and after a backfill."""

import tempfile
from pathlib import Path

from processes import time_command

from foldproof.archive.reader import open_archive


def main() -> None:
    """Print each command's seconds on both archives."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        home = Path(temporary_directory)
        demo, day = home / "demo", home / "demo" / "days" / "2025-03-30.csv"
        time_command(home, "demo", demo)
        commands = [
            ("--help",),
            ("versions", demo),
            ("log", demo),
            ("diff", demo, "2025-03-23.1", "2025-03-30.1"),
            ("predict", demo, day, "--to", home / "scores.csv"),
            ("verify", demo),
            ("verify --since", demo),
            ("lineage", demo, "--to", home / "lineage"),
            ("trace", demo, "t0060000"),
            ("export", demo, "--to", home / "export.zip"),
            ("report", demo, "--index", "--to", home / "report"),
            ("check", day, "--label", "abroad"),
            ("monitor", demo),
            ("promote", demo, "--reason", "a benchmark", "--force"),
            ("run", demo),
        ]
        seconds = []
        for backfilled in (False, True):
            if backfilled:
                backfill = time_command(home, "backfill", demo, "--from", "2025-03-01", "--to", "2025-03-27")
            # All but the newest entry count as verified.
            since = "verify", "--since", open_archive(demo).log.digests[-2]
            arguments = [(*since, *rest) if name == "verify --since" else (name, *rest) for name, *rest in commands]
            seconds.append([time_command(home, *command).seconds for command in arguments])
        versions = len(open_archive(demo).versions)
    print(f"| command | 3 versions | {versions} versions |\n|---|--:|--:|")
    for command, small_archive, large_archive in zip(commands, *seconds, strict=True):
        print(f"| `{command[0]}` | {small_archive:.2f} s | {large_archive:.2f} s |")
    print(f"\nThe backfill of 27 runs took {backfill.seconds:.0f} s.")


if __name__ == "__main__":
    main()
