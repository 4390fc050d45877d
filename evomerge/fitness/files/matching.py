"""Compares a generated answer with the correct one."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")


def answer_line(text: str) -> str:
    """Returns the first line of the text, without surrounding whitespace."""
    return text.split("\n")[0].strip()


def as_whole_number(text: str) -> str:
    """Returns 12 for 12.0, which is how pandas and spreadsheets write it, and any other text as it is."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def last_number(text: str) -> Decimal | None:
    """Returns the last number in the text, ignoring thousands separators, or None if there is none."""
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def by_pattern(text: str, pattern: str) -> str | None:
    """Returns the pattern's last match in the text (its first group, if it has one), or None without a match."""
    matches = list(re.finditer(pattern, text))
    if not matches:
        return None
    last = matches[-1]
    return (last[1 if last.re.groups else 0] or "").strip()


def is_correct(response: str, answer: str, match: str, pattern: str | None) -> bool:
    """Returns whether the response matches the answer: by `pattern`, by last number, or exactly on its first line."""
    if pattern is not None:
        found = by_pattern(response, pattern)
        return found is not None and found in (answer, by_pattern(answer, pattern))
    if match == "last_number":
        return last_number(response) == last_number(answer)
    return answer_line(response) in (answer, as_whole_number(answer))
