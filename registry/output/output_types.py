"""What `output=` may be, each with its schema and its check."""

from __future__ import annotations

import faulthandler
import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, get_args
from urllib.parse import quote

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import ErrorType

from registry.concurrency.collector import collector_paused
from registry.concurrency.processes import Processes
from registry.core.errors import InvalidRequestError
from registry.core.forking import lazy_property
from registry.core.request import OutputSpec
from registry.providers.common.wire import MAX_WRITTEN_MARKS, allowed_name, has_more_marks

_CACHED = 256
_MAX_REASONS = 10
_MAX_REASON_LENGTH = 1000
_QUICK_LENGTH = 16_000
_QUICK_WORK, _WORK_TO_EXPLAIN, _WORK_TO_CHECK = 5 * 10**6, 2 * 10**7, 10**8
"""In the answer's length times the schema's. Past the last two, that step takes a child process."""
_MOST_WORK_FOR_ALTERNATIVES = 4 * 10**9
"""Past it, a schema with alternatives gives no reason: the errors of all of them could fill the memory."""
PATTERN_SECONDS = 2.0
"""How long a `TimedSchema` may take to check one value."""
_CHECKED_FORMATS = ("date", "email", "idn-email", "idn-hostname", "ipv4", "ipv6", "regex", "uuid")
"""Not `date-time` or `time`, which would refuse the local times that pydantic's fields take."""
_SHOWN_KEYWORDS = ("type", "enum", "const", "format", "multipleOf")
"""Their errors hold only what the schema says."""
_ALTERNATIVES = re.compile('"(?:any|one)Of"')
_WORD = re.compile(r"\w+")
_PYDANTIC_ERRORS = frozenset(get_args(ErrorType))
_FROM_THE_SCHEMA = frozenset(
    {"expected", "gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length"}
    | {"actual_length", "field_type", "class_name", "max_digits", "decimal_places", "whole_digits"}
)
"""The details of a pydantic error that hold nothing of the answer."""
_NUMBER_AS_TEXT = re.compile(r'"\s*+[-+]?(?:nan|inf|[\d._]++e)', re.IGNORECASE)


class MismatchError(ValueError):
    """The value is JSON, but not what was asked for. The message quotes nothing of it."""

    def __init__(self, message: str, in_full: str = "") -> None:
        super().__init__(message)
        self.in_full = in_full or message


class OutputType(ABC):
    """One value of `output=`, with its schema and its check."""

    def __init__(self, schema: dict[str, Any] | None) -> None:
        title = str(schema.get("title", "")) if schema else ""
        self.spec = OutputSpec(allowed_name(title) or "output", schema)

    @abstractmethod
    def validate(self, value: Any, text: str) -> Any:
        """`value` is `text`, parsed."""

    def is_quick(self, length: int) -> bool:
        """True if an answer of this length can be searched and checked on the event loop."""
        return length <= _QUICK_LENGTH

    @lazy_property
    def only_field(self) -> str | None:
        properties = (self.spec.schema or {}).get("properties", {})
        return next(iter(properties)) if len(properties) == 1 else None

    @lazy_property
    def takes_any_text(self) -> bool:
        return not any(
            part.keys() & {"enum", "const", "pattern", "format"}
            or part.get("type") in ("integer", "number", "boolean")
            for part in _objects_in(self.spec.schema)
        )

    @lazy_property
    def vocabulary(self) -> set[str]:
        """The words of the fields' names and of their choices."""
        choices = [part.get("enum", []) for part in _objects_in(self.spec.schema)]
        return words_in([choices, [name.replace("_", " ") for name in self._field_names]])

    @lazy_property
    def _field_names(self) -> set[str]:
        fields = (part.get("properties") for part in _objects_in(self.spec.schema))
        return {name for names in fields if isinstance(names, dict) for name in names}

    def _mismatch(self, reasons: Iterable[tuple[Sequence[str | int], str, str]]) -> MismatchError:
        """The error for these reasons, with and without the answer's data. An undeclared key is such data."""
        lines, in_full = [], []
        for path, reason, full_reason in islice(reasons, _MAX_REASONS):
            parts = [
                str(part) if isinstance(part, int) or part in self._field_names else "*" for part in path
            ]
            lines.append(f"{'.'.join(parts) or 'the top level'}: {reason}")
            in_full.append(
                f"{'.'.join(map(str, path)) or 'the top level'}: {full_reason}"[:_MAX_REASON_LENGTH]
            )
        return MismatchError("; ".join(dict.fromkeys(lines)), "; ".join(dict.fromkeys(in_full)))


class _AnyObject(OutputType):
    def validate(self, value: Any, text: str) -> Any:
        if not isinstance(value, dict):
            raise MismatchError("the top level: should be an object")
        return value


class _PythonType(OutputType):
    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter = TypeAdapter[Any](annotation)
            super().__init__(self._adapter.json_schema())
        except Exception as error:
            raise InvalidRequestError(
                "`output` takes a type that JSON can hold, such as a pydantic model, or a JSON Schema."
            ) from error

    def validate(self, value: Any, text: str) -> Any:
        if has_more_marks(text, MAX_WRITTEN_MARKS):
            raise MismatchError(f"it has more than {MAX_WRITTEN_MARKS:,} commas and brackets")
        try:
            with collector_paused():
                result = self._adapter.validate_json(text)
        except ValidationError as error:
            with collector_paused():
                details = error.errors(include_url=False, include_input=False)
        else:
            # pydantic turns the text "NaN" into a float.
            if _NUMBER_AS_TEXT.search(text) and not _is_finite(
                self._adapter.dump_python(result, warnings=False)
            ):
                raise MismatchError("a number is not finite")
            return result
        raise self._mismatch((each["loc"], _pydantic_reason(each, value), each["msg"]) for each in details)


class _JsonSchema(OutputType):
    def __init__(self, text: str) -> None:
        import jsonschema_rs

        unchecked = set(jsonschema_rs.known_formats(jsonschema_rs.Draft202012)) - set(_CHECKED_FORMATS)
        try:
            self._validator = jsonschema_rs.validator_for(
                json.loads(text, object_hook=_with_escaped_reference),
                validate_formats=True,
                formats=dict.fromkeys(unchecked, lambda _: True),
                keywords={"pattern": _Pattern},
                pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine"),
                offline=True,
            )
        except jsonschema_rs.ValidationError as error:
            if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
                raise InvalidRequestError(
                    "`output` has a $ref to something outside the schema, or an unknown $schema."
                ) from error
            place = ".".join(map(str, ["$", *error.instance_path]))
            raise InvalidRequestError(f"`output` is not a valid JSON Schema, at {place}.") from error
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError("`output` is malformed, or nested too deeply.") from error
        super().__init__(json.loads(text))
        self._text, self._length = text, len(text) + 1000

    def is_quick(self, length: int) -> bool:
        return length * self._length <= _QUICK_WORK

    def validate(self, value: Any, text: str) -> Any:
        work = len(text) * self._length
        with suppress(UnicodeEncodeError):
            if work < _WORK_TO_CHECK and self._validator.is_valid(value):
                return value
        if work < _WORK_TO_EXPLAIN:
            self.check(value, work)
        else:
            _processes.run(_check, self._text, text, work)
        return value

    def check(self, value: Any, work: int) -> None:
        """Raises a mismatch with its reasons. That is slow, since the validator first lists every error."""
        from jsonschema_rs import ValidationError as SchemaMismatch

        try:
            if work < _MOST_WORK_FOR_ALTERNATIVES or not _ALTERNATIVES.search(self._text):
                self._validator.validate(value)
            elif not self._validator.is_valid(value):
                raise MismatchError("the top level: should satisfy the schema")
        except UnicodeEncodeError:
            raise MismatchError("a text has half of a surrogate pair") from None
        except SchemaMismatch as first:
            errors = self._validator.iter_errors(value) if work < _WORK_TO_EXPLAIN else [first]
        else:
            return
        raise self._mismatch(map(_schema_reason, errors))


def _check(schema: str, answer: str, work: int) -> None:
    _json_schema(schema).check(json.loads(answer), work)


class TimedSchema(_JsonSchema):
    """A schema whose patterns may backtrack for ever. A child process checks it, within a time limit."""

    def __init__(self, text: str, for_the_model: dict[str, Any]) -> None:
        super().__init__(text)
        OutputType.__init__(self, for_the_model)

    def is_quick(self, length: int) -> bool:
        return False

    def validate(self, value: Any, text: str) -> Any:
        try:
            _processes.run(_check_in_time, self._text, text, PATTERN_SECONDS, os.getpid())
        except ChildProcessError:
            raise MismatchError("its patterns could not be checked in time") from None
        return value


def _check_in_time(text: str, answer: str, seconds: float, parent: int) -> None:
    """Ends this process when the time is up, since nothing else stops a match on every system."""
    if os.getpid() == parent:
        raise ChildProcessError("this application can't start one")
    schema = _json_schema(text)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
        try:
            schema.check(json.loads(answer), len(answer) * schema._length)
        finally:
            faulthandler.cancel_dump_traceback_later()


class _Pattern:
    """The `pattern` keyword, in Python's dialect: the validator's own refuses many that people write."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._pattern = re.compile(value)

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not self._pattern.search(instance):
            raise ValueError(f"should match {self._pattern.pattern}")


_ANY_OBJECT = _AnyObject(None)
_python_type: Callable[[Any], OutputType] = lru_cache(_CACHED)(_PythonType)
_json_schema = lru_cache(_CACHED)(_JsonSchema)
_processes = Processes(4)


def output_type(output: Any) -> OutputType:
    if output is dict:
        return _ANY_OBJECT
    if isinstance(output, OutputType):
        return output
    if isinstance(output, Mapping):
        try:
            text = json.dumps(output, allow_nan=False, default=dict)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(
                "`output` is a mapping that JSON can't hold, so not a JSON Schema."
            ) from error
        return _json_schema(text)
    if output is None or isinstance(output, str):
        raise InvalidRequestError("`output` takes a type or a JSON Schema. For any JSON object, pass `dict`.")
    try:
        hash(output)
    except TypeError:
        return _PythonType(output)
    return _python_type(output)


def _pydantic_reason(detail: ErrorDetails, answer: Any) -> str:
    """Says what is wrong without quoting the value, as a parser's or validator's own words may."""
    if detail["type"] not in _PYDANTIC_ERRORS or detail["type"] in ("value_error", "assertion_error"):
        message = detail["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
        return _without_words_of(answer, message[:_MAX_REASON_LENGTH])
    if _FROM_THE_SCHEMA.issuperset(detail.get("ctx", ())):
        return detail["msg"]
    return detail["type"].replace("_", " ")


def _without_words_of(answer: Any, message: str) -> str:
    """Hides the answer's words in a message. Short plain ones stay, unless one is a whole value."""
    values = {str(value).casefold() for value in _values_in(answer)}
    words = words_in(answer)

    def shown(found: re.Match[str]) -> str:
        word = found[0]
        is_plain = len(word) <= 3 and word.isalpha() and word.islower()
        return "…" if word.casefold() in (values if is_plain else words) else word

    return _WORD.sub(shown, message)


def words_in(value: Any) -> set[str]:
    """The words of a text, or of the values in parsed JSON, in lower case."""
    return {word for each in _values_in(value) for word in _WORD.findall(str(each).casefold())}


def _values_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _values_in(child)
    else:
        yield value


def _schema_reason(error: Any) -> tuple[Sequence[str | int], str, str]:
    """The error's place, and its reason without the answer's data and with it."""
    keyword = error.kind.name
    if keyword == "required":
        reason = f"lacks {error.kind.property}"
    elif keyword in ("additionalProperties", "unevaluatedProperties"):
        reason = "has a field that the schema does not list"
    elif keyword == "pattern":
        reason = error.message
    elif keyword in _SHOWN_KEYWORDS or keyword.startswith(("min", "max", "exclusive")):
        reason = f"should satisfy {json.dumps({keyword: error.kind.value}, default=str)[:300]}"
    else:
        reason = f"should satisfy {keyword}"
    # The validator's message names only the first choices.
    return error.instance_path, reason, f"{error.message}; {reason}" if keyword == "enum" else error.message


def _with_escaped_reference(part: dict[str, Any]) -> dict[str, Any]:
    """Escapes a `$ref`, into which people write a definition's name with spaces or in any script."""
    if isinstance(reference := part.get("$ref"), str) and reference.startswith("#/"):
        part["$ref"] = "#" + quote(reference[1:], safe="/%$")
    return part


def _objects_in(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from _objects_in(child)


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
