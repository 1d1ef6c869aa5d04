"""Keeping the credentials in an address out of logs and saved settings."""

import re

REDACTED = "REDACTED"
_ADDRESS = re.compile(r"""\b[a-z][a-z0-9+.-]{0,20}://[^\s'"]+""", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/?#]*@")
_VALUE = re.compile(r"([?&;#][^=&;#]{0,80}=)([^&]+)")
_HARMLESS = re.compile(r"true|false|\d{1,3}|main|master")  # Links have ?download=true or ?dl=1.


def redact_address(address: str) -> str:
    """Any value in a query may be a token, whatever its name."""
    if "://" not in address or address.startswith("hf://"):  # There an @ names a revision.
        return address
    return _VALUE.sub(
        lambda pair: pair[0] if _HARMLESS.fullmatch(pair[2]) else pair[1] + REDACTED,
        _USER.sub(f"{REDACTED}@", address),
    )


def redact(text: str) -> str:
    return _ADDRESS.sub(lambda address: redact_address(address[0]), text)
