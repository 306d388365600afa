"""Finds the endpoint, region and keys for S3 in `storage_options`, the environment and boto3."""

import importlib.util
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from feedline.errors import DeniedError, require, warn
from feedline.io.stores.client import TransientError
from feedline.io.stores.credentials import Login, Provider, is_on
from feedline.io.stores.urls import scrubbed

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_USUAL_ENDPOINT = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
# botocore renews keys ten minutes before they expire, at the latest.
_KEY_LIFE = timedelta(minutes=9)


def amazon_login(root: str, config: dict[str, Any]) -> Login:
    """The login for a bucket. It names an `endpoint` unless Amazon's usual one is meant."""
    profile, provider = config.pop("profile", None), config.pop("credential_provider", None)
    anonymous = is_on(config.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE")))
    if anonymous:
        config["skip_signature"], provider = True, None
    elif provider is None:
        provider = _given_keys(config, profile)
    searches = not (anonymous or provider or {"access_key_id", "metadata_endpoint"} & config.keys())
    if region := config.get("region") or os.environ.get("AWS_REGION"):
        config["region"] = region

    paths = (Path(os.environ.get(name, usual)).expanduser() for name, usual in _FILES.items())
    files = [path for path in paths if os.access(path, os.R_OK) and path.is_file()]
    has_boto3 = importlib.util.find_spec("boto3") is not None
    ignored = is_on(os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"))
    unsettled = bool(files or ignored) and not {"endpoint", "region"} <= config.keys()
    if (searches and (profile or files or has_boto3)) or (unsettled and has_boto3):
        return _from_boto3(root, config, profile, provider, searches=searches)

    _from_environment(config)
    if "endpoint" not in config and any(b"endpoint_url" in file.read_bytes() for file in files):
        warn(
            f"read: {root} is read from Amazon. The AWS files name an endpoint_url, but reading "
            'them needs boto3: pip install ".[cloud]", or pass storage_options={"endpoint": ...}.'
        )
    has_role = any(name.startswith(("AWS_WEB_IDENTITY", "AWS_CONTAINER")) for name in os.environ)
    if searches and is_on(os.environ.get("AWS_EC2_METADATA_DISABLED")) and not has_role:
        config["skip_signature"] = True  # obstore would ask the metadata service regardless.
    return Login(config, provider)


def bucket_url(root: str, config: dict[str, Any]) -> str:
    """The address to which obstore appends a key."""
    usual = f"https://s3.{config.get('region', 'us-east-1')}.amazonaws.com"
    endpoint = str(config.get("endpoint", usual)).rstrip("/")
    has_name = "endpoint" in config and is_on(config.get("virtual_hosted_style_request"))
    return endpoint if has_name else f"{endpoint}/{root.partition('://')[2]}"


def _given_keys(config: dict[str, Any], profile: str | None) -> Provider | None:
    """A provider of the keys in the options or the environment, if there are any.

    If obstore got them as settings, it would add any session token that the environment holds,
    although that may belong to other keys.
    """
    names = ("access_key_id", "secret_access_key", "session_token")
    if names[0] in config and names[1] in config:
        key, secret, token = (config.pop(name, None) for name in names)
    elif names[0] in config or not profile:
        key, secret, token = (config.get(n) or os.environ.get(f"AWS_{n.upper()}") for n in names)
        token = token or os.environ.get("AWS_TOKEN")
    else:
        return None
    keys = {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}
    return keys.copy if key and secret else None


def _from_environment(config: dict[str, Any]) -> None:
    if endpoint := next(filter(None, map(os.environ.get, _ENDPOINTS)), None):
        config.setdefault("endpoint", endpoint)
    if region := os.environ.get("AWS_DEFAULT_REGION"):
        config.setdefault("region", region)


def _from_boto3(
    root: str,
    config: dict[str, Any],
    profile: str | None,
    provider: Provider | None,
    *,
    searches: bool,
) -> Login:
    """Fill in the region and endpoint as boto3 would, and with `searches` the keys too."""
    boto3 = require("boto3", extra="cloud", purpose="Reading S3 with an AWS profile")
    from botocore.exceptions import BotoCoreError, ClientError, ConfigParseError, ProfileNotFound
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(profile_name=profile, region_name=config.get("region"))
        if session.region_name:
            config["region"] = session.region_name
        if "endpoint" not in config:
            config |= _endpoint(session, root.partition("://")[2], config)
        if searches:
            if session.get_credentials() is None:
                return Login(config | {"skip_signature": True}, found_nothing=True)
            found = Boto3CredentialProvider(session, ttl=_KEY_LIFE)
            found.config = {}
            provider = found
            provider()  # An expired login shows now, and not as a failed request.
    except (BotoCoreError, ClientError) as error:
        reason = scrubbed(error, config)
        if not searches and isinstance(error, ProfileNotFound | ConfigParseError):
            warn(f"read: {root}: the AWS files are not used, since boto3 says: {reason}.")
            _from_environment(config)
            return Login(config, provider)
        problem = f"the AWS credentials cannot be loaded ({reason})"
        if _is_transient(error):
            raise TransientError(problem, unreachable=True, denied=True) from None
        raise DeniedError(
            f"read: {root}: {problem}. "
            'For a public bucket, pass storage_options={"anonymous": True}.'
        ) from None
    return Login(config, provider)


def _endpoint(session: Any, bucket: str, config: dict[str, Any]) -> dict[str, Any]:
    """The settings for the endpoint that boto3 would use. They are empty for Amazon's usual one."""
    from botocore import UNSIGNED
    from botocore.config import Config

    # With these, making a client looks for no keys, and asks no server for the machine's region.
    client = session.client("s3", config=Config(signature_version=UNSIGNED, defaults_mode="legacy"))
    endpoint, style = (
        client.meta.endpoint_url,
        (client.meta.config.s3 or {}).get("addressing_style"),
    )
    client.close()
    set_up = {name for name in _ENDPOINTS if os.environ.get(name)}
    if set_up == {"AWS_ENDPOINT"}:  # obstore's own variable, which boto3 does not know.
        return {"endpoint": os.environ["AWS_ENDPOINT"]}
    if _USUAL_ENDPOINT.fullmatch(endpoint) and not set_up:
        return {}
    if style == "virtual" and "virtual_hosted_style_request" not in config:
        endpoint = endpoint.replace("://", f"://{bucket}.", 1)
        return {"endpoint": endpoint, "virtual_hosted_style_request": True}
    return {"endpoint": endpoint}


def _is_transient(error: Exception) -> bool:
    """Whether the source of the keys is down, as opposed to refusing them."""
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 429 or "Throttl" in error.response.get("Error", {}).get("Code", "")
    down = (exceptions.ConnectionError, exceptions.HTTPClientError)
    return isinstance(error, (*down, exceptions.CredentialRetrievalError))
