"""uvicorn's fast HTTP/1.1, which by itself takes headers without end and loses a body sent with `Upgrade`."""

from __future__ import annotations

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with a limit on headers."""

    _header_bytes = 0
    """What has come since the last piece of a body, or the last request's end."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except HttpParserError:
            self.send_400_response("This is not a valid HTTP/1.1 request.")
            return
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Declines an upgrade, which Java's client offers by default, by returning the request without it."""
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            method = self.parser.get_method()
            if method == b"CONNECT":
                raise HttpParserError from None
            self.parser = HttpRequestParser(self)  # The old one is done if the request said `close`.
            headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
            rest: bytes = data[upgrade.args[0] :]
            return b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self.url, b"".join(headers), rest)
        return b""
