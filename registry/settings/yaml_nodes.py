"""Parses YAML into nodes, within fixed limits, and words its errors without quoting a line."""

from __future__ import annotations

import re
from typing import Any

import yaml
from msgspec.structs import replace

from registry.core.errors import ConfigError
from registry.settings.nodes import MAX_DEPTH, MAX_KEY_LENGTH, Node, Pairs

MAX_ALIASED_VALUES = 500_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_CUT = re.compile(r" #[^\sA-Za-z#]")
_MAVEN_TOKEN = rb"(?m)^( *(?:- +)?(?:[\w.-]+: +)?)@([\w.-]+)@"


def parse_yaml(data: bytes, name: str) -> list[Node]:
    try:
        return _Composer(data, name).documents()
    except yaml.YAMLError as error:
        message = _explain(error, data, name)
    # Maven replaces `@project.version@` at build time; until then it is not YAML.
    if re.search(rb"(?m)^\W{0,3}spring[:.]", data) and re.search(_MAVEN_TOKEN, data):
        return parse_yaml(re.sub(_MAVEN_TOKEN, rb"\1${\2}", data), name)
    raise ConfigError(message)


def _explain(error: yaml.YAMLError, data: bytes, name: str) -> str:
    """Words a syntax error. PyYAML's own message quotes the line, which may hold a secret."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = data.count(b"\n", 0, getattr(error, "position", 0)) + 1
        return f"{name}:{line}: not UTF-8 text, or holds a control character. Save the file as UTF-8."
    line = error.problem_mark.line
    text = b"".join(data.splitlines()[line : line + 1])
    context = error.context or ""
    if re.match(rb" *\t", text):
        fix = "Indent with spaces: YAML allows no tabs."
    elif text.startswith(b"```"):
        fix = "Remove the ``` lines, which are Markdown."
    elif no_break := re.search(rb"(?m)^[^#\n]*?(?::|^ *)\xc2\xa0", data):
        line = data.count(b"\n", 0, no_break.end())
        fix = "Replace the no-break space on this line with an ordinary one."
    elif "escape" in (error.problem or ""):
        fix = "Put a value with backslashes in single quotes."
    elif "flow" in context and b"${" in text:
        fix = 'Inside {...} or [...] a placeholder needs quotes: {api-key: "${NAME}"}.'
    elif error.context_mark and re.search("flow|quoted|simple key", context):
        line = error.context_mark.line
        fix = "Write 'key: value', with a space after the colon."
        fix = fix if "key" in context else "Check the brackets, commas and quotes from here on."
    else:
        fix = "Check the indentation and the space after each colon. Quote a value that holds symbols."
    problem = re.sub(r"""(?:, but|(?<=character)|(?<=handle)) .*['"].*""", "", error.problem or "")
    return f"{name}:{line + 1}: not valid YAML ({problem}). {fix}"


class _Composer:
    """Builds nodes from parser events: PyYAML's C composer recurses without limit and can crash Python."""

    def __init__(self, data: bytes, name: str) -> None:
        self._next = _Loader(data).get_event
        self._name = name
        self._lines = data.decode("utf-8-sig", "replace").splitlines()
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._size = self._aliased = self._deepest = 0

    def documents(self) -> list[Node]:
        documents = []
        while (event := self._next()) is not None:
            if isinstance(event, yaml.DocumentStartEvent):
                documents.append(self._node(self._next(), 0))
        return documents

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if type(event) is yaml.AliasEvent:
            return self._alias(event.anchor, line, depth)
        if event.anchor is None:
            return self._content(event, line, depth)
        self._anchors.pop(event.anchor, None)
        size, deepest, self._deepest = self._size, self._deepest, depth
        node = self._content(event, line, depth)
        self._anchors[event.anchor] = (node, self._size - size, self._deepest - depth)
        self._deepest = max(deepest, self._deepest)
        return node

    def _content(self, event: Any, line: int, depth: int) -> Node:
        if type(event) is yaml.ScalarEvent:
            self._size += 1 + len(event.value) // 100
            # `!secret` and `&secret` parse as an empty value with a tag or an anchor.
            if (event.tag or "tag:")[:4] != "tag:" or (event.anchor and not event.value and not event.style):
                return Node("", self._name, line, "tagged")
            if event.style or event.tag == "tag:yaml.org,2002:str":
                return Node(event.value, self._name, line, "quoted", self._altered(event))
            value = None if event.value in _NULLS else event.value
            return Node(value, self._name, line, "plain", self._altered(event))
        self._size += 1
        self._reach(depth + 1, line)
        if type(event) is yaml.MappingStartEvent:
            return Node(self._pairs(depth + 1), self._name, line)
        items = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.append(self._node(event, depth + 1))
        return Node(tuple(items), self._name, line)

    def _altered(self, event: Any) -> str:
        start, end = event.start_mark, event.end_mark
        if end.line > start.line and event.style != "|":
            typed = self._lines[start.line + (event.style == ">") : end.line + bool(end.column)]
            if not all(line.endswith((",", "\\")) for line in [*filter(None, map(str.strip, typed))][:-1]):
                return "runs over several lines, which YAML joins into one. Start each item with '- '."
        elif not event.style and _CUT.match("".join(self._lines[end.line : end.line + 1]), end.column):
            return "ends at ' #', which starts a comment. Put it in single quotes."
        return ""

    def _pairs(self, depth: int) -> Pairs:
        pairs, merged = Pairs(), list[Node]()
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._node(event, depth)
            text = event.value if type(event) is yaml.ScalarEvent else _key_text(key)
            if len(text) > MAX_KEY_LENGTH:
                raise self._error(key.line, f"a key is longer than {MAX_KEY_LENGTH} characters.")
            node = self._node(self._next(), depth)
            node.line = key.line
            if text == "<<" and key.style == "plain":
                merged.extend(node.value if isinstance(node.value, tuple) else (node,))
            else:
                pairs.append((text, node))
        present = {key for key, _ in pairs} if merged else set()
        for source in merged:
            if not isinstance(source.value, Pairs):
                raise self._error(source.line, "'<<' merges sections, as in '<<: *defaults'.")
            pairs.extend(pair for pair in source.value if pair[0] not in present)
            present.update(key for key, _ in source.value)
        return pairs

    def _alias(self, anchor: Any, line: int, depth: int) -> Node:
        if anchor not in self._anchors:
            raise self._error(
                line, "an alias names no anchor that ends before it. Quote a value that starts with '*'."
            )
        node, size, height = self._anchors[anchor]
        self._size += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise self._error(line, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values.")
        self._reach(depth + height, line)
        return replace(node, line=line)

    def _reach(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(line, f"nested more than {MAX_DEPTH} levels deep.")
        self._deepest = max(self._deepest, depth)

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self._name}:{line}: {message}")


def _key_text(key: Node) -> str:
    """A key as text. Spring's `[a.b]` is a list of one to YAML when it is not quoted."""
    if isinstance(key.value, tuple) and len(key.value) == 1 and isinstance(key.value[0].value, str):
        return f"[{key.value[0].value}]"
    return key.value if isinstance(key.value, str) else "?"
