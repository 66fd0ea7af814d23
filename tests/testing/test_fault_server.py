import socket
import sys
from urllib.parse import urlsplit

import pytest

from tests.fleet import dead


@pytest.mark.parametrize("body", [b"", b'{"model"'])
def test_a_request_that_its_client_left_unfinished_is_not_served(serve, body):
    server = serve()
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(b"POST /api/chat HTTP/1.1\r\ncontent-length: 50\r\n\r\n" + body)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100) == b""
    assert server.wait_until_idle() and not server.requests


@pytest.mark.skipif(sys.platform != "linux", reason="it rests on how Linux picks a free port")
def test_a_stopped_servers_port_goes_to_no_other_server_and_it_can_come_back(serve):
    stopped = {urlsplit(server.url).port: server for server in (dead(serve()) for _ in range(50))}
    for _ in range(2000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in stopped
    port, server = stopped.popitem()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    server.start()
    socket.create_connection(("127.0.0.1", port)).close()
