"""`Limits`: the most that a server accepts. Nothing here needs torch or FastAPI, since the flags are made from it."""

from __future__ import annotations

import dataclasses
import json
from typing import Sequence

from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import MAX_GIVEN_LENGTH, MAX_LENGTH
from ipu_t5.core.setting_names import setting


@dataclasses.dataclass(frozen=True)
class Limits:
    """The most that a server accepts.

    Args:
        max_body_bytes: The size of a request's body.
        max_inputs: The texts, documents or labels in a request. With `n`, a prompt counts so many times.
        max_tokens: The tokens in one text or in all the labels, and the most that a request may ask to have written.
        max_schema_bytes: The size of a request's JSON schema, `regex` or `choices`.
        max_queue: The inputs of all requests that are waiting or running.
    """

    max_body_bytes: int = 2**20
    max_inputs: int = 256
    max_tokens: int = MAX_LENGTH
    max_schema_bytes: int = 2**14
    max_queue: int = 1024

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_int(name, value, maximum=MAX_GIVEN_LENGTH if name == "max_tokens" else 2**31)

    def check_inputs(self, count: int, noun: str = "inputs") -> None:
        if count > (limit := min(self.max_inputs, self.max_queue)):  # A larger request would never find room.
            raise UserError(f"This request has {count:,} {noun}, and the limit is {limit:,}. Send fewer in each.")

    def check_lengths(self, lengths: Sequence[int]) -> None:
        for index, length in enumerate(lengths):
            if length > self.max_tokens:
                raise UserError(
                    f"Input {index} has {length:,} tokens, and the limit is {self.max_tokens:,}. Shorten or split it."
                )

    def check_label_tokens(self, count: int) -> None:
        if count > self.max_tokens:  # Each input scores them all, as if it wrote them.
            raise UserError(
                f"The labels have {count:,} tokens in all, and the limit is {self.max_tokens:,}. Send fewer or shorter."
            )

    def check_max_length(self, max_length: int) -> None:
        if max_length > self.max_tokens:
            raise UserError(f"{setting('max_length')} is over the limit of {self.max_tokens:,}. Lower it.")

    def check_constraint(self, name: str, value: object) -> None:
        size = len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())
        if size > self.max_schema_bytes:
            raise UserError(
                f"This {setting(name)} has {size:,} bytes, and the limit is {self.max_schema_bytes:,}. Shorten it."
            )
