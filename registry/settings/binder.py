"""Matches the keys of files, variables and code against the schema, in Spring's relaxed way."""

from __future__ import annotations

import re

from msgspec import Struct

from registry.settings.configuration import KeyPath
from registry.settings.nodes import MAX_DEPTH, Node, Pairs
from registry.settings.problems import Problems, near_miss, shown, unknown_key
from registry.settings.protections import is_protection
from registry.settings.shapes import Shape, kebab, relaxed, split_key

QUOTE_IT = "starts with '!' or '&', which mean something else in YAML. Put the value in quotes."


class Assignment(Struct, gc=False):
    """What one source says a setting is."""

    rank: tuple[int, int]
    """Its source's number, then its shape's priority. The highest wins."""
    shape: Shape
    node: Node
    items: dict[int, Node] | None = None
    """By index, for a list that is not written as one text."""


class Binder:
    """Gathers every source's assignments. Values are not looked at, so an overridden one can't fail."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.assignments: dict[KeyPath, list[Assignment]] = {}
        self.sections: dict[KeyPath, Node] = {}
        """Where each section was first opened."""
        self.named: dict[KeyPath, Node] = {}
        """Entries of `models`, `runtimes` and the like, which count even when empty."""
        self.ignored: list[tuple[KeyPath, str, Node]] = []
        """Keys that set nothing of what they may seem to, each with the path above it."""
        self._source = 0

    def next_source(self) -> None:
        """What is bound from now on wins over all before it."""
        self._source += 1

    def bind(self, shape: Shape, node: Node, path: KeyPath = ()) -> None:
        path = shape.target or path
        if node.style == "tagged":
            self.problems.about(node.origin, path, QUOTE_IT)
        elif shape.kind == "list":
            self._list(shape, node, path)
        elif shape.kind == "json":
            self._json(shape, node, path)
        elif shape.kind not in ("section", "map"):
            if self._is_single(node, path):
                self._assign(shape, node, path)
        elif isinstance(node.value, Pairs):
            self.sections.setdefault(path, node)
            (self._section if shape.kind == "section" else self._map)(shape, node, path)
        elif node.value not in (None, "", ()):
            self._short_form(shape, node, path)

    def _section(self, shape: Shape, node: Node, path: KeyPath) -> None:
        seen: dict[str, Node] = {}
        for key, child in node.value:
            head, rest = split_key(key)
            field = shape.fields.get(relaxed(head))
            # Ours is one word, so in a file shared with an application, a section `audit` is that one's.
            is_theirs = (
                shape.guarded and relaxed(head) == "audit" and (rest or isinstance(child.value, Pairs))
            )
            if field is None or is_theirs:
                self._unknown(shape, head, child.under(rest) if rest else child, path)
                continue
            here = (*path, field.name)
            if rest:
                self.bind(field, child.under(rest), here)
            elif (field.guarded is not None and not field.target) or self._is_first(seen, here, child):
                self.bind(field, child, here)

    def _map(self, shape: Shape, node: Node, path: KeyPath) -> None:
        seen: dict[str, Node] = {}
        for key, child in node.value:
            name, rest = _split_name(key, shape.item, child)
            if self._lacks_space(key, child, path):
                continue
            here = (*path, name)
            self._note_name(path, name, child)
            if shape.item.kind == "section":
                self.named.setdefault(here, child)
            if rest:
                self.bind(shape.item, child.under(rest), here)
            elif self._is_first(seen, here, child):
                self.bind(shape.item, child, here)

    def _list(self, shape: Shape, node: Node, path: KeyPath) -> None:
        indexed: list[tuple[int, Node]] = []
        if isinstance(node.value, Pairs):
            for key, child in node.value:
                head, rest = split_key(key)
                is_index = head.isdecimal() and len(head) < 7
                indexed.append(
                    (int(head), child.under(rest) if rest else child) if is_index else (0, child.under(key))
                )
        elif isinstance(node.value, tuple):
            indexed.extend(enumerate(node.value))
        else:
            self._assign(shape, node, path)
            return
        earlier = self.assignments.get(path, [])
        # `backups[0]` and `backups[1]` of one source arrive apart, and make one list.
        goes_on = (
            isinstance(node.value, Pairs) and earlier and earlier[-1].rank == (self._source, shape.priority)
        )
        if (items := earlier[-1].items if goes_on else None) is None:
            items = {}
            self._assign(shape, node, path, items)
        for index, child in indexed:
            here = (*path, str(index))
            for item in self._item(shape.item, child, here):
                if items.setdefault(index, item) is not item:
                    self._repeated(items[index], item, here)

    def _item(self, shape: Shape, node: Node, path: KeyPath) -> list[Node]:
        """The value of a list's item, which for a backup may stand under `model`."""
        if not shape.takes_a_name:
            return [node] if self._is_single(node, path) else []
        if not isinstance(node.value, Pairs):
            return [node] if self._is_name(shape, node, path) else []
        for key, child in node.value:
            if relaxed(key) != "model":
                self._unknown(shape, key, child, path)
        return [
            child for key, child in node.value if relaxed(key) == "model" and self._is_single(child, path)
        ]

    def _json(self, shape: Shape, node: Node, path: KeyPath) -> None:
        if len(path) > 2 * MAX_DEPTH:
            self.problems.about(node.origin, path[:3], "is nested too deeply.")
        elif isinstance(node.value, Pairs) and node.value:
            seen: dict[str, Node] = {}
            for key, child in node.value:
                # Only the tail of a dotted key nests: keys inside the mapping belong to the provider.
                name, rest = split_key(key) if node.style == "variable" else (_unbracketed(key), "")
                self._note_name(path, name, child)
                if rest:
                    self.bind(shape, child.under(rest), (*path, name))
                elif not self._lacks_space(key, child, path) and self._is_first(seen, (*path, name), child):
                    self.bind(shape, child, (*path, name))
        elif path[-1] != shape.name:
            self._assign(shape, node, path)
        elif node.value:
            self.problems.about(node.origin, path, "takes keys with values.")

    def _short_form(self, shape: Shape, node: Node, path: KeyPath) -> None:
        if shape.takes_a_name and not isinstance(node.value, tuple):
            if self._is_name(shape, node, path):
                self._assign(shape.fields["model"], node, (*path, "model"))
        elif shape.guarded is None or shape.takes_a_name or not path:
            keys = [kebab(field.name) for field in shape.fields.values()]
            example = "model" if shape.takes_a_name else next(iter(keys), "NAME") if path else "layer1"
            found = "a list" if isinstance(node.value, tuple) else "one value"
            fix = (
                "Use 'backups' for several."
                if shape.name == "backup"
                else "Each colon needs a space after it."
            )
            self.problems.about(node.origin, path, f"takes keys such as '{example}: ...', not {found}. {fix}")

    def _note_name(self, path: KeyPath, name: str, node: Node) -> None:
        """Notes a protection that wrong indentation has made into the name of a tier, header or pattern."""
        if is_protection(name):
            self.ignored.append((path, name, node))
        elif (path[-1], name) == ("patterns", "terms"):
            self.problems.add(node.origin, "'terms' belongs beside 'patterns': check the indentation.")

    def _is_name(self, shape: Shape, node: Node, path: KeyPath) -> bool:
        head = re.match(r"([\w-]+)[:=]", node.value) if isinstance(node.value, str) else None
        if head and relaxed(head[1]) in shape.fields:
            self.problems.add(node.origin, unknown_key(node.value, shape, path, has_value=False), path)
            return False
        return self._is_single(node, path)

    def _is_single(self, node: Node, path: KeyPath) -> bool:
        if isinstance(node.value, Pairs | tuple):
            found = "a list" if isinstance(node.value, tuple) else "a section"
            fix = "Check the indentation, and quote a value that holds brackets or ': '."
            self.problems.about(node.origin, path, f"takes one value, not {found}. {fix}")
            return False
        if node.style == "tagged":
            self.problems.about(node.origin, path, QUOTE_IT)
        return node.style != "tagged"

    def _lacks_space(self, key: str, node: Node, path: KeyPath) -> bool:
        """Reports a key such as `{Authorization:secret}`, but not a model such as `qwen2.5:7b:`."""
        if node.value is not None or node.style == "code" or ":" not in key:
            return False
        head = key.partition(":")[0]
        if path == ("models",) and relaxed(head) != "apikey":
            return False
        self.problems.about(node.origin, path, f"needs a space after the colon of '{shown(head)}:'.")
        return True

    def _unknown(self, shape: Shape, key: str, node: Node, path: KeyPath) -> None:
        if shape.guarded is not None:
            head = re.split(r"[:=]", key)[0]
            # Tiers above 1 all mean layer 2, so a Spring application's third layer is simply unused.
            if (path and re.fullmatch(r"layer[3-9]", relaxed(head))) or not near_miss(head, shape.guarded):
                self.ignored.append((path, key, node))
                return
        elif not path and key.startswith("x-"):
            return
        self.problems.add(node.origin, unknown_key(key, shape, path, has_value=node.value is not None), path)

    def _assign(self, shape: Shape, node: Node, path: KeyPath, items: dict[int, Node] | None = None) -> None:
        assignments = self.assignments.setdefault(path, [])
        rank = (self._source, shape.priority)
        for assignment in assignments[-4:]:
            if assignment.rank == rank:
                self._repeated(assignment.node, node, path)
                return
        assignments.append(Assignment(rank, shape, node, items))

    def _is_first(self, seen: dict[str, Node], path: KeyPath, node: Node) -> bool:
        first = seen.setdefault(path[-1], node)
        if first is not node:
            self._repeated(first, node, path)
        return first is node

    def _repeated(self, first: Node, again: Node, path: KeyPath) -> None:
        self.problems.about(again.origin, path, f"is repeated: it is also at {first.origin}. Keep one.")


def _unbracketed(key: str) -> str:
    return key[1:-1] if key.startswith("[") and key.endswith("]") and "][" not in key else key


def _split_name(key: str, item: Shape, node: Node) -> tuple[str, str]:
    """Where a name ends in `gpt-4.1.options.top-p`: before the first key that the schema knows."""
    if (name := _unbracketed(key)) != key or item.kind != "section":
        return name, ""
    if key.startswith("["):
        return split_key(key)
    holds_keys = isinstance(node.value, Pairs)
    for dot in re.finditer(r"\.", key):
        head, rest = split_key(key[dot.end() :])
        field = item.fields.get(relaxed(head))
        if field and (rest or not holds_keys or field.kind in ("section", "map", "json")):
            return key[: dot.start()], key[dot.end() :]
    name, _, last = key.rpartition(".")
    is_misspelt_key = name and last[:1].isalpha() and not holds_keys and node.value not in (None, "")
    return (name, last) if is_misspelt_key else (key, "")
