"""A key in HTTP's `Authorization` header. Where there is no key, nothing is sent and everyone is admitted."""

import hmac


def headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def admits(key: str | None, authorization: str) -> bool:
    if not key:
        return True
    scheme, _, shown = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(shown.strip().encode(), key.encode())
