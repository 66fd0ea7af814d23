"""Keeps reasoning apart from the answer, with the same result wherever the text is cut into chunks."""

from __future__ import annotations

import re

from registry.core.reply import Delta, ReasoningDelta, TextDelta

Deltas = list[Delta]

_LOOK_AHEAD = 2
_LOOK_BEHIND = 16
_OPENING_QUOTE = re.compile(r"(?:^|[\s(])[`'\"“‘«(\[*]+\Z")
_SENTENCE_GOES_ON = re.compile(r"[,.;:)]| [a-z]")

# Before the first word; in text that a lone tag may yet end; in a block; just after it; in the answer.
_START, _UNSURE, _BLOCK, _GAP, _ANSWER = range(5)


class ThinkTags:
    """Splits text in `<think>` tags from the answer."""

    _state = _START
    _tail = ""
    """What may be the start of a tag."""
    _behind = ""
    _quoting: _Quoting | None = None

    def __init__(self, expected: bool, tag: str = "think") -> None:
        """`expected` holds text back until it is known not to be reasoning."""
        self._expected = expected
        self._open, self._close = f"<{tag}>", f"</{tag}>"
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self._held: list[str] = []

    @property
    def undecided(self) -> str:
        return "".join(self._held) + self._tail

    def as_deltas(self) -> Deltas:
        return [*map(ReasoningDelta, self.reasoning), *map(TextDelta, self.text)]

    def add_text(self, chunk: str, out: Deltas) -> None:
        state = self._state
        if state == _START and not (self._held or self._tail or chunk[0] == "<" or chunk[0].isspace()):
            state = self._state = _UNSURE
        if state == _ANSWER or (state == _UNSURE and not (self._expected or self._tail or "<" in chunk)):
            self.text.append(chunk)
            out.append(TextDelta(chunk))
        else:
            self._scan(self._tail + chunk, out, last=False)

    def add_reasoning(self, chunk: str, out: Deltas) -> None:
        """A server that sends reasoning in a field of its own leaves none in the text."""
        if self._state == _START:
            self._release(out)
        self.reasoning.append(chunk)
        out.append(ReasoningDelta(chunk))

    def close(self, out: Deltas, cut: bool) -> None:
        if self._tail:
            self._scan(self._tail, out, last=True)
        if not self._held or self._state == _BLOCK:
            return
        if cut and self._expected:
            self._think(self._take_held(), out)
        else:
            self._release(out)

    def take_unclosed_block(self, out: Deltas) -> None:
        """For an answer that ended normally inside its first block: some models open one and just answer."""
        if self._state == _BLOCK and not self.text:
            answer = "".join(self.reasoning)
            self.reasoning.clear()
            self._say(answer, out)

    def _scan(self, text: str, out: Deltas, last: bool) -> None:
        self._tail = ""
        if self._state == _START:
            word = text.lstrip()
            if word.startswith(self._open):
                self._held.clear()
                self._state, text = _BLOCK, word[len(self._open) :]
            elif self._open.startswith(word) and not last:
                self._held.append(text[: len(text) - len(word)])
                self._tail = word
                return
            else:
                self._state, text = _UNSURE, self._take_held() + text
        if self._state != _GAP:
            text = self._until_end_tag(text, out, last)
        if text := text.lstrip():
            self._state = _ANSWER
            self._say(text, out)

    def _until_end_tag(self, text: str, out: Deltas, last: bool) -> str:
        """Returns what follows the tag."""
        start = search_from = 0
        while (tag := text.find(self._close, search_from)) >= 0:
            search_from = tag + len(self._close)
            ahead = text[search_from : search_from + _LOOK_AHEAD]
            if len(ahead) < _LOOK_AHEAD and not last:
                break
            self._pass_on(text[start:tag], out)
            start = tag
            if self._ends_thinking(ahead):
                if self._state == _UNSURE:
                    self._rethink(out)
                self._held.clear()
                self._state = _GAP
                return text[search_from:]
        else:
            tag = text.rfind("<", max(start, len(text) - len(self._close)))
            if last or tag < 0 or not self._close.startswith(text[tag:]):
                tag = len(text)
        self._pass_on(text[start:tag], out)
        self._tail = text[tag:]
        return ""

    def _pass_on(self, piece: str, out: Deltas) -> None:
        if self._state == _BLOCK:
            self._behind = (self._behind + piece)[-_LOOK_BEHIND:]
            self._think(piece, out)
        elif self._expected:
            self._held.append(piece)
        else:
            self._say(piece, out)

    def _ends_thinking(self, ahead: str) -> bool:
        if self._state == _BLOCK:
            return not (_OPENING_QUOTE.search(self._behind) and ahead[:1] in tuple("`'\"”’»"))
        if self._expected and ahead == "\n\n":
            return True
        self._quoting = self._quoting or _Quoting(self._open)
        return not self._quoting.quotes_tag(self._held if self._expected else self.text, ahead)

    def _rethink(self, out: Deltas) -> None:
        """A lone tag: all before it was reasoning. What a caller has seen as text is not sent again."""
        if self._expected:
            self._think(self._take_held(), out)
        else:
            self._think("".join(self.text), [])
            self.text.clear()

    def _think(self, piece: str, out: Deltas) -> None:
        """Space at either end of the reasoning is left out, so any is held until a word follows it."""
        if not self.reasoning:
            piece = piece.lstrip()
        words = piece.rstrip()
        if words:
            self.reasoning.append(self._take_held() + words)
            out.append(ReasoningDelta(self.reasoning[-1]))
        if len(words) < len(piece):
            self._held.append(piece[len(words) :])

    def _say(self, piece: str, out: Deltas) -> None:
        if piece:
            self.text.append(piece)
            out.append(TextDelta(piece))

    def _release(self, out: Deltas) -> None:
        self._say(self._take_held() + self._tail, out)
        self._state, self._tail = _ANSWER, ""

    def _take_held(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held


class _Quoting:
    """Tells whether a lone end tag is only being talked about. It reads each piece of text once."""

    _pieces_read = _fences = _ticks = _quotes = 0
    _opened = False

    def __init__(self, opening_tag: str) -> None:
        self._open = opening_tag

    def quotes_tag(self, pieces: list[str], ahead: str) -> bool:
        text = "".join(pieces[self._pieces_read :])
        self._pieces_read = len(pieces)
        self._opened = self._opened or self._open in text
        self._fences += text.count("```")
        _, newline, line = text.rpartition("\n")
        if newline:
            self._ticks = self._quotes = 0
        self._ticks += line.replace("```", "").count("`")
        self._quotes += line.replace("\\\\", "").replace('\\"', "").count('"')
        if self._opened or self._fences % 2 or self._ticks % 2 or self._quotes % 2:
            return True
        words = line.rstrip()
        if words and words == line:
            return _OPENING_QUOTE.search(line[-_LOOK_BEHIND:]) is not None
        starts_sentence = not words or words[-1] in ".!?。"
        return not starts_sentence or _SENTENCE_GOES_ON.match(ahead) is not None
