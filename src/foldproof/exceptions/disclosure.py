"""The disclosure policy for signed or shared output: the log, pages, exports, Prefect, notifications and events.

Such output may contain settings, file names, column names (once a file is known to have a header), the names of
accepted classes, days, line numbers, counts and scores. It must not contain a value from the user's rows. foldproof's
errors put such values in `private_detail`. A library's error can quote anything, so its text is never shared.
"""

import traceback
from pathlib import Path

from foldproof.exceptions import FoldproofError, UsageError


def to_shareable_error(error: BaseException) -> FoldproofError:
    """Convert `error` to a `FoldproofError` whose message may be shared outside the user's terminal."""
    if isinstance(error, FoldproofError):
        return error
    if isinstance(error, MemoryError):
        return FoldproofError("Out of memory. This implies nothing about the archive; run again with more memory.")
    if isinstance(error, OSError) and error.strerror:
        return UsageError(f"{error.filename or 'Error'}: {error.strerror}.")
    frames = traceback.extract_tb(error.__traceback__)
    location = f" in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    internal_error = FoldproofError(f"{type(error).__name__}{location}. This is a bug in foldproof; please report it.")
    return internal_error.with_private_detail("\n" + "".join(traceback.format_exception(error)))


def format_private_error(error: FoldproofError) -> str:
    """Return the message of `error` with its private detail, for the user's terminal only."""
    return f"{error} {error.private_detail}".rstrip()
