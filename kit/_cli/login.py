"""Who may use the dashboard that `kit ui` serves."""

import secrets

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from ..ui import Authorize


def token_gate(token: str, cookie: str) -> Authorize:
    """Allow whoever has opened a link with the token, which then moves from the address bar to a cookie."""

    def matches(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    def authorize(request: Request) -> bool | Response:
        if matches(request.query_params.get("token", "")):
            response = RedirectResponse(f"?{request.url.remove_query_params('token').query}".rstrip("?") or "./", 303)
            response.set_cookie(cookie, token, httponly=True, samesite="lax")
            return response
        return matches(request.cookies.get(cookie, "")) or PlainTextResponse(
            "Open the link that `kit ui` printed.", 403
        )

    return authorize
