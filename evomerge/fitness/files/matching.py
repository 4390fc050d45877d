"""How a written answer is compared with the right one."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")


def answer_line(text: str) -> str:
    return text.split("\n")[0].strip()


def as_whole_number(text: str) -> str:
    """Returns 12 for 12.0, which is how pandas and spreadsheets write it, and any other text as it is."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def by_pattern(text: str, pattern: str) -> str | None:
    """The last match: its first group, if the pattern has one."""
    matches = list(re.finditer(pattern, text))
    return (matches[-1][bool(matches[-1].re.groups)] or "").strip() if matches else None


def is_right(response: str, answer: str, match: str, pattern: str | None) -> bool:
    if pattern is not None:
        found = by_pattern(response, pattern)
        return found is not None and found in (answer, by_pattern(answer, pattern))
    if match == "last_number":
        return last_number(response) == last_number(answer)
    return answer_line(response) in (answer, as_whole_number(answer))
