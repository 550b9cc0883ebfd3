"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class VosoError(Exception):
    """A problem that the user can fix. The command line prints it without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str]) -> VosoError:
    """The error for a name that is not among `known`, with the likeliest alternatives."""
    known = sorted(known)
    if len(known) <= 15:
        return VosoError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")
    close = get_close_matches(name, known)
    return VosoError(f"unknown {kind} {name!r}" + (f"; did you mean {' or '.join(close)}?" if close else ""))
