"""An OpenID Connect provider on a loopback port."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

_KEYS = {}


def private_key(name):
    """A name that starts with `ec` gives an elliptic curve key. Threads that ask at once get the same one."""
    if name not in _KEYS:
        is_ec = name.startswith("ec")
        made = ec.generate_private_key(ec.SECP256R1()) if is_ec else rsa.generate_private_key(65537, 2048)
        _KEYS.setdefault(name, made)
    return _KEYS[name]


def algorithm_of(name):
    return "ES256" if name.startswith("ec") else "RS256"


class Issuer:
    def __init__(self):
        self.key_names, self.discovery, self.fetches, self.is_down = ["first"], {}, 0, False
        issuer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(503 if issuer.is_down else 200)
                self.end_headers()
                self.wfile.write(json.dumps(issuer.page(self.path)).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/realms/staff"
        self.settings = {"issuer": self.url, "audience": "modelreg"}

    def page(self, path):
        if path == "/realms/staff/.well-known/openid-configuration":
            self.fetches += 1
            return {"issuer": self.url, "jwks_uri": f"{self.url}/certs"} | self.discovery
        # Like Entra ID's, the keys name no algorithm.
        keys = [
            jwt.get_algorithm_by_name(algorithm_of(name)).to_jwk(private_key(name).public_key(), as_dict=True)
            | {"kid": name}
            for name in self.key_names
        ]
        return {"keys": keys}

    def claims(self, **changes):
        usual = {"iss": self.url, "aud": "modelreg", "sub": "kim", "groups": ["ward-staff"]}
        claims = usual | {"exp": time.time() + 600} | changes
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, key="first", kid=None, **changes):
        return jwt.encode(self.claims(**changes), private_key(key), algorithm_of(key), {"kid": kid or key})

    def __enter__(self):
        Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
