"""What the sections share: their base class, and the kinds of value that need a check of our own."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PositiveInt,
    WithJsonSchema,
)
from pydantic_core import PydanticCustomError

TIER_NAME = re.compile(r"[^\W\d_][\w.-]{0,63}")


class Section(BaseModel):
    """The base of each group of settings."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True, allow_inf_nan=False
    )


def _number_or_name(value: object) -> int | str:
    text = str(value).strip()
    if re.fullmatch(r"\+?0*[1-9][0-9]{0,8}(\.0+)?", text):
        return int(float(text))
    if not TIER_NAME.fullmatch(text):
        raise PydanticCustomError("tier", "should be a tier's name, or a whole number from 1")
    return text


def _none_if_off(value: object) -> object:
    return None if str(value).strip().lower() in ("off", "none") else value


def _delay(value: object) -> int | str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|off|[1-9][0-9]{0,8}", text):
        raise PydanticCustomError("delay", "should be auto, off, or a whole number of milliseconds")
    return int(text) if text.isdecimal() else text


def _regular_expression(value: object) -> str:
    try:
        return re.compile(str(value)).pattern
    except (re.error, OverflowError, RecursionError) as error:
        problem = {"why": str(error)}
        raise PydanticCustomError("pattern", "should be a regular expression: {why}", problem) from None


Usd = Annotated[Decimal, Field(ge=0, le=1_000_000)]
Budget = Annotated[Usd | None, BeforeValidator(_none_if_off)]
Limit = Annotated[PositiveInt | None, BeforeValidator(_none_if_off)]
Tier = Annotated[int | str, PlainValidator(_number_or_name), WithJsonSchema({"type": "string"})]
Delay = Annotated[int | str, PlainValidator(_delay), WithJsonSchema({"type": "string"})]
Pattern = Annotated[str, BeforeValidator(_regular_expression)]
