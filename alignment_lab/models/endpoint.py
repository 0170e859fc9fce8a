"""A server's address, and the key that may be sent to it."""

import os
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from alignment_lab.errors import LabError

KEY_VARIABLE = "ALIGNMENT_LAB_API_KEY"
SERVED = "served"
"""In place of the precision and the digests, which a server does not tell."""
_OPENAI = "https://api.openai.com/v1"
_EXAMPLE = "http://127.0.0.1:8080/v1"


@dataclass(frozen=True)
class Endpoint:
    """The base URL of an OpenAI-compatible server. It holds no secret, so it may be stored and printed."""

    url: str

    @classmethod
    def checked(cls, url: object) -> "Endpoint":
        """Check a URL that a user gave. The errors do not repeat it, as it may hold a key."""
        text = str(url).strip().rstrip("/")
        keys = [os.environ.get(name, "").strip() for name in (KEY_VARIABLE, "OPENAI_API_KEY")]
        if set(text) & set("@?#") or any(len(key) >= 12 and key in text for key in keys):
            raise LabError(
                "--endpoint holds a key, a password or a query, which would be stored with the results. "
                f"Give the base URL alone, such as {_EXAMPLE}, and put the key in {KEY_VARIABLE}."
            )
        try:
            parts = urlsplit(text)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url or not text.isprintable() or " " in text:
            raise LabError(f"--endpoint is not a URL. Give the server's base URL, such as {_EXAMPLE}.")
        return cls(text)

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    @property
    def takes_openai_settings(self) -> bool:
        """Whether OPENAI_API_KEY may go here. It is usually a paid key, which no other host should see."""
        meant_for = os.environ.get("OPENAI_BASE_URL") or _OPENAI
        return self.is_loopback or urlsplit(self.url)[:2] == urlsplit(meant_for)[:2]

    def key(self) -> str:
        """Read the key from the environment. It is empty if there is none for this server."""
        for name in [KEY_VARIABLE, "OPENAI_API_KEY"] if self.takes_openai_settings else [KEY_VARIABLE]:
            if key := os.environ.get(name, "").strip():
                if not (key.isascii() and key.isprintable()):
                    raise LabError(f"{name} holds characters that no key has. Set it again.")
                return key
        return ""
