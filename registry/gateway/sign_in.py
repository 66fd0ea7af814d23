"""Sign-in by OpenID Connect: checks a token, and finds its user and team."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from typing import Any

import jwt

from registry.core.clock import Clock
from registry.gateway.callers import MAX_USER_CHARACTERS, expiry_of, person_caller
from registry.gateway.errors import ApiError
from registry.gateway.exchange import Caller
from registry.gateway.issuer import PAUSE_SECONDS, Issuer
from registry.settings.schema.gateway import GatewaySettings, OidcSettings

Claims = dict[str, Any]

MAX_TOKEN_BYTES = 32 << 10
"""Entra ID's largest, with 200 groups, has a third of this."""

_ALGORITHMS = (*(family + bits for family in ("RS", "PS", "ES") for bits in ("256", "384", "512")), "EdDSA")
_CLOCK_SKEW_SECONDS = 30
"""For a token from an issuer whose clock is ahead. It does not extend a token's expiry."""
_REMEMBERED_TOKENS = 20_000
_FAULTS: dict[type, str] = {
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidAudienceError: "is for another audience than gateway.oidc.audience",
    jwt.InvalidIssuerError: "is from another issuer than gateway.oidc.issuer",
    jwt.InvalidAlgorithmError: "is not signed with RSA, ECDSA or EdDSA",
}
"""In our own words, since the library's can quote a part of the token."""


class SignIn:
    """Turns tokens into callers, and remembers them until the settings or the issuer's keys change."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._issuer: Issuer | None = None
        self._checked: OrderedDict[bytes, tuple[Caller, object]] = OrderedDict()
        """By each token's digest, with the keys that checked it."""

    def follow(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._checked.clear()
        if settings.oidc is None:
            self._issuer = None
        elif self._issuer is None or self._issuer.url != settings.oidc.issuer:
            self._issuer = Issuer(settings.oidc.issuer, self._clock)

    def refresh_if_due(self) -> None:
        if self._issuer:
            self._issuer.refresh_if_due()

    async def caller_of(self, token: bytes, digest: bytes) -> Caller | None:
        """`None` if sign-in is off, or if this is no token."""
        if (issuer := self._issuer) is None:
            return None
        known = self._checked.get(digest)
        if known and known[1] is issuer.keys and self._clock.now() < known[0].expires_at:
            issuer.refresh_if_due()
            return known[0]
        if token.count(b".") != 2:
            return None
        if len(token) > MAX_TOKEN_BYTES:
            raise _invalid(f"is larger than {MAX_TOKEN_BYTES >> 10} KiB")
        issuer.refresh_if_due()
        if (caller := self._check(token)) is None:
            await issuer.refresh()
            caller = self._check(token)
        if caller is None and not issuer.keys:
            message = "The gateway can't get the issuer's signing keys. Its log says why."
            raise ApiError(
                503, "issuer_unavailable", message, headers=[(b"retry-after", b"%d" % PAUSE_SECONDS)]
            )
        if caller is None:
            raise _invalid("is not signed by a key of the issuer")
        self._checked[digest] = caller, issuer.keys
        if len(self._checked) > _REMEMBERED_TOKENS:
            self._checked.popitem(last=False)
        return caller

    def _check(self, token: bytes) -> Caller | None:
        """`None` if no known key signed it."""
        oidc = self._settings.oidc
        if not (oidc and self._issuer and (claims := _verified(token, self._issuer.keys, oidc))):
            return None
        if (expires_at := float(claims["exp"])) <= self._clock.now():
            raise _expired()
        user = _claim(claims, oidc.user_claim)
        if not (isinstance(user, str | int) and 0 < len(str(user)) <= MAX_USER_CHARACTERS):
            raise _invalid(f"names no user in its claim '{oidc.user_claim}'")
        return person_caller(str(user), self._team_of(claims, oidc.groups_claim), expires_at, self._settings)

    def _team_of(self, claims: Claims, claim: str) -> str:
        """The first team that has one of the token's groups. Keycloak puts a slash before each."""
        listed, now = _claim(claims, claim) or [], self._clock.now()
        groups = {
            str(group).removeprefix("/") for group in (listed if isinstance(listed, list) else [listed])
        }
        for name, team in self._settings.teams.items():
            if any(group.removeprefix("/") in groups for group in team.groups) and now < expiry_of(team):
                return name
        if groups:
            why = "None of this token's groups belongs to a team of this gateway, or that team has expired."
        elif "_claim_names" in claims or "hasgroups" in claims:
            why = "This user has too many groups for a token. Have the issuer send only the application's."
        else:
            why = f"This token has no groups in its claim '{claim}', and so no team."
        raise ApiError(403, "no_team", why)


def _verified(token: bytes, keys: list[dict[str, Any]], oidc: OidcSettings) -> Claims | None:
    """The token's claims, or `None` if none of these keys signed it."""
    issuer = oidc.issuer.rstrip("/")
    try:
        header = jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            raise jwt.InvalidAlgorithmError
        for key in keys:
            if header.get("kid") in (None, key.get("kid")) and key.get("alg", algorithm) == algorithm:
                with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError):
                    claims: Claims = jwt.decode(
                        token,
                        jwt.PyJWK(key, algorithm),
                        algorithms=_ALGORITHMS,
                        audience=oidc.audience,
                        issuer=(issuer, f"{issuer}/"),
                        leeway=_CLOCK_SKEW_SECONDS,
                        options={"require": ["exp"]},
                    )
                    return claims
    except jwt.ExpiredSignatureError:
        raise _expired() from None
    except jwt.MissingRequiredClaimError as error:
        raise _invalid(f"lacks the claim '{error.claim}'") from None
    except jwt.PyJWTError as error:
        raise _invalid(_FAULTS.get(type(error), "is no well-formed JSON Web Token")) from None
    return None


def _claim(claims: Claims, name: str) -> Any:
    """A claim by its whole name, which may be a URL, or else by its dotted path."""
    if name in claims:
        return claims[name]
    head, _, rest = name.partition(".")
    return _claim(claims[head], rest) if isinstance(claims.get(head), dict) else None


def unauthorized(code: str, message: str) -> ApiError:
    return ApiError(401, code, message, headers=[(b"www-authenticate", b"Bearer")])


def _invalid(fault: str) -> ApiError:
    return unauthorized("invalid_token", f"This token {fault}.")


def _expired() -> ApiError:
    return unauthorized("expired_token", "This token has expired. Sign in again.")
