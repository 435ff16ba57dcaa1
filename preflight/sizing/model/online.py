"""Asking the Hub for a model's config. Nothing is saved, and no weights are fetched."""

import http.client
import os
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from preflight.inputs.files import MAX_TEXT_BYTES
from preflight.inputs.hub_cache import first_line, home
from preflight.sizing.model.errors import Unsized
from preflight.sizing.model.tensors import is_count
from preflight.sizing.model.weights import parse_json

REPLY_SECONDS = 8.0


class _KeepTokenAtHome(urllib.request.HTTPRedirectHandler):
    """The Hub redirects both to itself, which needs the token, and to storage, which must not see it."""

    def redirect_request(self, req: urllib.request.Request, *arguments: Any, **named: Any) -> Any:
        new = super().redirect_request(req, *arguments, **named)
        if new and urllib.parse.urlsplit(new.full_url)[:2] != urllib.parse.urlsplit(req.full_url)[:2]:
            new.remove_header("Authorization")
        return new


def fetch_file(model_id: str, name: str) -> dict[str, Any] | None:
    """Fetch a JSON file of the model; None if there is no such file."""
    return _get(f"{model_id}/resolve/main/{name}", model_id)


def fetch_count(model_id: str) -> int | None:
    """Fetch the Hub's own sum over the model's safetensors headers."""
    summary = (_get(f"api/models/{model_id}", model_id) or {}).get("safetensors")
    total = summary.get("total") if isinstance(summary, dict) else None
    return total if is_count(total) else None


def _get(route: str, model_id: str) -> dict[str, Any] | None:
    env = dict(os.environ)  # not `launch.env`: a config must not choose where the user's token is sent
    url = f"{(env.get('HF_ENDPOINT') or 'https://huggingface.co').rstrip('/')}/{route}"
    if not url.startswith(("https://", "http://")):
        raise Unsized("HF_ENDPOINT is no http or https address", "correct it, or drop --online")
    token = (env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN", "")).strip()
    token = token or first_line(env.get("HF_TOKEN_PATH") or os.path.join(home(env), "token"))
    headers = {"Authorization": f"Bearer {token}"} if token.isprintable() and token.isascii() and token else {}
    try:
        request = urllib.request.Request(url, headers=headers)
        with urllib.request.build_opener(_KeepTokenAtHome).open(request, timeout=REPLY_SECONDS) as reply:
            return parse_json(reply.read(MAX_TEXT_BYTES), route)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 404:
            return None
        fix = "check the id; for a gated model, set HF_TOKEN" if error.code in (401, 403) else "try again later"
        raise Unsized(f"the Hub answered {error.code} for {model_id}", fix) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        problem = f"the Hub cannot be reached: {getattr(error, 'reason', error)}"
        raise Unsized(problem, "check the network and HF_ENDPOINT, or drop --online") from None
