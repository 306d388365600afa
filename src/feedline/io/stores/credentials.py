"""From `storage_options` and the credentials that a user already has, to obstore's settings.

obstore itself reads each cloud's environment variables, and asks for the machine's role. This adds
what it lacks: AWS profiles, Azure's connection string and login, and the option names of fsspec.
"""

import importlib.util
import os
import shutil
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from feedline.errors import DeniedError, require
from feedline.io.stores.urls import scrubbed

_SHARED_NAMES = {"anon": "skip_signature", "anonymous": "skip_signature"}
_NAMES = {
    "s3": {
        "key": "access_key_id",
        "secret": "secret_access_key",
        "token": "session_token",
        "endpoint_url": "endpoint",
        "region_name": "region",
        "requester_pays": "request_payer",
    },
    "gs": {"endpoint": "base_url", "endpoint_url": "base_url"},
    "az": {"sas_token": "sas_key"},
}
_CONNECTION_STRING = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
    "UseDevelopmentStorage": "use_emulator",
}
_AZURE_SECRETS = ("key", "token", "secret", "sas", "msi", "client_id", "cli")
# botocore renews keys ten minutes before they expire, at the latest.
_KEY_LIFE = timedelta(minutes=9)


class Login(NamedTuple):
    config: dict[str, Any]
    provider: Any = None


def find_login(cloud: str, root: str, options: Mapping[str, Any]) -> Login:
    """`cloud` is "s3", "gs" or "az"."""
    names = _SHARED_NAMES | _NAMES[cloud]
    config = {}
    for name, value in {**options, **options.get("client_kwargs", {})}.items():
        if value is not None and name not in ("client_kwargs", "client_options", "headers"):
            short = name.lower().removeprefix("aws_")
            config[names.get(short, short)] = value
    if provider := config.pop("credential_provider", None):
        return Login(config, provider)
    if cloud == "s3":
        return _amazon(root, config)
    return Login(_google(config) if cloud == "gs" else _azure(config))


def _amazon(root: str, config: dict[str, Any]) -> Login:
    profile = config.pop("profile", None)
    if "secret_access_key" in config and "access_key_id" in config:
        # As settings, they would be mixed with the session token that the environment may hold.
        given = {name: config.pop(name) for name in ("access_key_id", "secret_access_key")}
        given |= {"token": config.pop("session_token", None), "expires_at": None}
        return Login(config, given.copy)
    keys = "access_key_id" in config or ("AWS_ACCESS_KEY_ID" in os.environ and not profile)
    if keys or config.get("skip_signature") or "metadata_endpoint" in config:
        return Login(config)
    has_files = any(
        Path(os.environ.get(variable, f"~/.aws/{name}")).expanduser().is_file()
        for variable, name in (
            ("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
            ("AWS_CONFIG_FILE", "config"),
        )
    )
    if profile or has_files or importlib.util.find_spec("boto3"):
        return _from_boto3(root, config, profile)
    has_role = any(name.startswith(("AWS_WEB_IDENTITY", "AWS_CONTAINER")) for name in os.environ)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not has_role:
        config["skip_signature"] = True  # obstore would ask the metadata service regardless.
    return Login(config)


def _from_boto3(root: str, config: dict[str, Any], profile: str | None) -> Login:
    boto3 = require("boto3", extra="cloud", purpose="Reading S3 with an AWS profile")
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import get_session
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        core = get_session()
        region = config.get("region") or os.environ.get("AWS_REGION")
        session = boto3.Session(botocore_session=core, profile_name=profile, region_name=region)
        endpoint = core.get_scoped_config().get("endpoint_url")
        if endpoint and "AWS_ENDPOINT_URL" not in os.environ:
            config.setdefault("endpoint", endpoint)
        if session.region_name:
            config["region"] = session.region_name
        if session.get_credentials() is None:
            return Login(config | {"skip_signature": True})
        provider = Boto3CredentialProvider(session, ttl=_KEY_LIFE)
        provider.config = {}
        provider()  # An expired login shows now, and not as a failed request.
    except (BotoCoreError, ClientError) as error:
        raise DeniedError(
            f"read: {root}: the AWS credentials cannot be loaded ({scrubbed(error, config)}). "
            'For a public bucket, pass storage_options={"anonymous": True}.'
        ) from None
    return Login(config, provider)


def _google(config: dict[str, Any]) -> dict[str, Any]:
    config.pop("project", None)  # Reading needs none.
    token = config.pop("token", None)
    if token == "anon":
        config["skip_signature"] = True
    elif isinstance(token, Mapping):
        config["service_account_key"] = orjson.dumps(token).decode()
    elif token not in (None, "google_default", "cloud"):
        config["application_credentials" if os.path.isfile(token) else "bearer_token"] = token
    return config


def _azure(config: dict[str, Any]) -> dict[str, Any]:
    def has_secret(names: list[str]) -> bool:
        return any(word in name.lower() for name in names for word in _AZURE_SECRETS)

    text = config.pop("connection_string", None)
    if text is None and not has_secret(list(config)):
        text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    for name, _, value in (part.partition("=") for part in (text or "").split(";")):
        if name in _CONNECTION_STRING:
            config.setdefault(_CONNECTION_STRING[name], value)
    given = [*config, *(name for name in os.environ if name.startswith("AZURE_"))]
    if not has_secret(given) and shutil.which("az") and Path("~/.azure").expanduser().is_dir():
        config["use_azure_cli"] = True
    return config
