"""Reads configuration files, as text or as nodes."""

from __future__ import annotations

import re
from pathlib import Path

from registry.core.errors import ConfigError
from registry.core.forking import building
from registry.settings.nodes import MAX_KEY_LENGTH, Node, Pairs
from registry.settings.yaml_nodes import parse_yaml

MAX_FILE_BYTES = 8 * 1024 * 1024
_SLIPS = {
    r"\\[^:=#! nu\r\n]": "has lost a backslash. In a properties file, write each one twice.",
    r"[^,=:|\s] *\\[\r\n]+\s*[^,|\s]": "runs over several lines, which are joined. End each with a comma.",
    r"\S +# ": "has a comment, which would be part of the value. Give it a line of its own.",
}


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: can't be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MB.")
    return data


def read_text(path: Path) -> str:
    try:
        return _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None


def read_documents(path: Path, name: str) -> list[Node]:
    """Parses a YAML or properties file. `name` stands for it in messages."""
    if path.suffix.lower() == ".properties":
        # Java's tools save Latin-1, which does no harm in a comment or in another program's value.
        return _parse_properties(_read_bytes(path).decode("utf-8-sig", "surrogateescape"), name)
    return parse_yaml(_read_bytes(path), name)


def _parse_properties(text: str, name: str) -> list[Node]:
    """As Spring reads them: a repeated key's last value holds, and `#---` begins another document."""
    with building:
        import javaproperties

    documents: list[dict[str, Node]] = [{}]
    line = 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                if len(element.key) > MAX_KEY_LENGTH or not element.key.isprintable():
                    raise ValueError
                altered = _altered(element.source, is_repeated=element.key in documents[-1])
                documents[-1][element.key] = Node(element.value.strip() or None, name, line, altered=altered)
            elif element.source.strip() in ("#---", "!---"):
                documents.append({})
            line += len(element.source.splitlines())
    except ValueError:
        raise ConfigError(
            f"{name}:{line}: not a line of key=value in UTF-8, or has a broken \\u escape."
        ) from None
    return [Node(Pairs(document.items()), name, 1) for document in documents if document]


def _altered(source: str, is_repeated: bool) -> str:
    """How the reading of a property may differ from what its writer meant."""
    if is_repeated:
        return "is repeated, so the earlier line would not count. Put all on one line."
    return next((how for slip, how in _SLIPS.items() if re.search(slip, source.replace("\\\\", "/"))), "")
