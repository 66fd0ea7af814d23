import socket
from urllib.parse import urlsplit

import pytest


@pytest.mark.parametrize("body", [b"", b'{"model"'])
def test_a_request_that_its_client_left_unfinished_is_not_served(serve, body):
    server = serve()
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(b"POST /api/chat HTTP/1.1\r\ncontent-length: 50\r\n\r\n" + body)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100) == b""
    assert server.wait_until_idle() and not server.requests
