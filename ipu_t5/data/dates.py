"""A generated task that needs no download, and that pretrained T5 can't do: writing dates in ISO form."""

from __future__ import annotations

import datetime
import random

from ipu_t5.data.dataset import Dataset

NAME = "normalize_dates"
_SPLITS = {"validation": slice(0, 200), "train": slice(200, 8200)}
_FIRST, _LAST = datetime.date(1950, 1, 1), datetime.date(2029, 12, 31)
# Not `strftime`, whose names follow the locale.
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_FORMS = ("{month} {day}, {year}", "{day} {month} {year}", "the {nth} of {month}, {year}", "{month:.3} {nth} {year}")


class Dates(Dataset):
    """The built-in Task `normalize_dates`."""

    def __init__(self) -> None:
        super().__init__({split: read(split) for split in _SPLITS})
        self.name = NAME
        self.is_named = True

    def is_available_offline(self, split: str) -> bool:
        return True


def read(split: str) -> list[tuple[str, str]]:
    """A split's (input, target) pairs. No date is in both splits."""
    generator = random.Random(0)
    days = generator.sample(range(_FIRST.toordinal(), _LAST.toordinal() + 1), _SPLITS["train"].stop)
    return [_pair(datetime.date.fromordinal(day), generator.choice(_FORMS)) for day in days][_SPLITS[split]]


def _pair(date: datetime.date, form: str) -> tuple[str, str]:
    suffix = "th" if 11 <= date.day <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(date.day % 10, "th")
    written = form.format(year=date.year, month=_MONTHS[date.month - 1], day=date.day, nth=f"{date.day}{suffix}")
    return f"normalize date: {written}", date.isoformat()
