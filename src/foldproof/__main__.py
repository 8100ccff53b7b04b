"""The entry point of `python -m foldproof`."""

from foldproof.cli import main

main()
