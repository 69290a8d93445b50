"""The one error that the command line shows without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something that the user can put right. The message says what, and how."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(word.lower()[:100], choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "None is allowed here."


def quote(text: str) -> str:
    """The user's text, made short and safe to print."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
