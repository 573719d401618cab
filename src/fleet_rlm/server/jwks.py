"""The public keys of an OIDC provider."""

import asyncio
import logging
from math import inf
from time import monotonic

import httpx
import jwt

from fleet_rlm.server.errors import ApiError

logger = logging.getLogger(__name__)

KEEP_SECONDS = 300
RETRY_SECONDS = 10
"""Anyone can name an unknown key, so that must not cause a fetch each time."""


class SigningKeys:
    """They are fetched when first needed, and kept while the provider is down."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._tried = -inf
        self._lock = asyncio.Lock()

    async def find(self, key_id: str | None) -> jwt.PyJWK:
        """The key that a token names."""
        if key_id not in self._keys or monotonic() - self._tried >= KEEP_SECONDS:
            async with self._lock:
                if monotonic() - self._tried >= RETRY_SECONDS:
                    await asyncio.to_thread(self._fetch)
                    self._tried = monotonic()
        if not self._keys:
            raise ApiError(503, "login_unavailable", "The keys at FLEET_RLM_JWKS_URL cannot be fetched.")
        if key_id not in self._keys:
            raise jwt.InvalidTokenError("its signing key is unknown")
        return self._keys[key_id]

    def _fetch(self) -> None:
        try:
            keys = jwt.PyJWKSet.from_dict(httpx.get(self._url, timeout=10).raise_for_status().json()).keys
        except (httpx.HTTPError, jwt.PyJWTError, ValueError, AttributeError) as error:
            logger.warning("The keys at FLEET_RLM_JWKS_URL cannot be fetched: %s", error)
            return
        # With a published symmetric key, anyone could sign.
        self._keys = {key.key_id: key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"}
