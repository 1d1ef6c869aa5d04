"""Keeping the credentials in an address out of logs and saved settings."""

import re

REDACTED = "REDACTED"
_ADDRESS = re.compile(r"""\b[a-z][a-z0-9+.-]{0,20}://[^\s'"]+""", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/?#]*@")
_SECRET = re.compile(
    r"([?&;#][\w.-]{0,40}(?:token|key|sig|secret|pass|pwd|auth|credential|code|jwt|policy)"
    r"[\w.-]{0,40}=)[^&]+",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    def without_secrets(address: re.Match[str]) -> str:
        if address[0].startswith("hf://"):  # where an @ names a revision
            return address[0]
        return _SECRET.sub(rf"\1{REDACTED}", _USER.sub(f"{REDACTED}@", address[0]))

    return _ADDRESS.sub(without_secrets, text)
