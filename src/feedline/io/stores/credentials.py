"""Turns `storage_options`, and the credentials that a user already has, into obstore's settings.

obstore itself reads some of each cloud's environment variables, and asks for the machine's role.
This adds what it lacks for Google and Azure, and the option names of fsspec. S3's part is in
`aws.py`.
"""

import os
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from datetime import UTC
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import orjson

from feedline.errors import ArgumentError, require
from feedline.io.stores.client import TransientError
from feedline.io.stores.urls import scrubbed

Provider: TypeAlias = Callable[[], Mapping[str, Any]]
"""Gives the current keys or token, in the form that obstore asks of a `credential_provider`."""

_SHARED_NAMES = {"anon": "skip_signature", "anonymous": "skip_signature"}
_NAMES = {
    "s3": {
        "key": "access_key_id",
        "secret": "secret_access_key",
        "token": "session_token",
        "endpoint_url": "endpoint",
        "endpoint_url_s3": "endpoint",
        "region_name": "region",
        "requester_pays": "request_payer",
    },
    "gs": {
        "endpoint": "base_url",
        "endpoint_url": "base_url",
        "service_account_path": "service_account",
    },
    "az": {
        "sas_token": "sas_key",
        "access_key": "account_key",
        "master_key": "account_key",
        "bearer_token": "token",
    },
}
_PREFIXES = {"s3": "^aws_", "gs": "^google_", "az": "^azure_(storage_)?"}

_GOOGLE_SOURCES = {
    "bearer_token": "GOOGLE_BEARER_TOKEN",
    "service_account_key": "GOOGLE_SERVICE_ACCOUNT_KEY",
    "service_account": "GOOGLE_SERVICE_ACCOUNT",
    "service_account_path": "GOOGLE_SERVICE_ACCOUNT_PATH",
    "application_credentials": "GOOGLE_APPLICATION_CREDENTIALS",
}
_KNOWN_TO_OBSTORE = (None, "service_account", "authorized_user")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"

_CONNECTION_STRING = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
    "UseDevelopmentStorage": "use_emulator",
}
_AZURE_SECRETS = {
    "token": "bearer_token",
    "account_key": "access_key",
    "federated_token_file": "workload_identity",
    "client_secret": "client_secret",
    "sas_key": "sas_token",
}
"""The `credential_type` of each secret, in the order in which obstore prefers them."""
_AZURE_LOGINS = {
    *_AZURE_SECRETS,
    *("client_id", "object_id", "msi_endpoint", "identity_endpoint", "msi_resource_id"),
    *("use_azure_cli", "credential_type", "fabric_session_token"),
}
# The variables that obstore reads. Others, such as `AZURE_OPENAI_API_KEY`, are not about storage.
_AZURE_SECRET_VARIABLE = re.compile(
    "AZURE_(STORAGE_((ACCOUNT|ACCESS|MASTER|SAS)_KEY|(SAS_)?TOKEN)"
    "|(STORAGE_)?CLIENT_SECRET|FEDERATED_TOKEN_FILE)"
)
_AZURE_LOGIN_VARIABLE = re.compile(
    "AZURE_((STORAGE_)?CLIENT_ID|OBJECT_ID|MSI_(ENDPOINT|RESOURCE_ID)|IDENTITY_ENDPOINT"
    "|USE_AZURE_CLI|CREDENTIAL_TYPE|FABRIC_SESSION_TOKEN)"
)


class Login(NamedTuple):
    """obstore's settings for a bucket, and the provider of its keys if those can expire."""

    config: dict[str, Any]
    provider: Provider | None = None
    found_nothing: bool = False
    """Whether it is anonymous only because the search for credentials came up empty."""


def settings_of(cloud: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options under obstore's shortest names. `cloud` is "s3", "gs" or "az"."""
    settings = {}
    for name, value in {**options, **options.get("client_kwargs", {})}.items():
        if value is not None and name not in ("client_kwargs", "client_options", "headers"):
            settings[_obstore_name(cloud, name)] = value
    return settings


def current(provider: Provider, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Ask a provider for its keys. If it fails, the error allows a retry and shows no secret."""
    try:
        return provider()
    except Exception as error:
        raise not_renewed(scrubbed(error, config)) from None


def not_renewed(reason: str) -> TransientError:
    problem = f"the credentials cannot be renewed ({reason})"
    return TransientError(problem, unreachable=True, denied=True)


def is_on(value: object) -> bool:
    """Whether obstore would take this value, which may be a string, for true."""
    return str(value).lower() in ("true", "1", "on", "yes", "y")


def _obstore_name(cloud: str, name: str) -> str:
    name = re.sub(_PREFIXES[cloud], "", name.lower())
    return (_SHARED_NAMES | _NAMES[cloud]).get(name, name)


def google_login(root: str, config: dict[str, Any]) -> Login:
    config.pop("project", None)  # Reading needs none.
    token, provider = config.pop("token", None), config.pop("credential_provider", None)
    if token == "anon" or is_on(config.get("skip_signature", os.getenv("GOOGLE_SKIP_SIGNATURE"))):
        # Without a token, which it never sends, obstore would open the credentials' file.
        return Login(_without_sources(config) | {"skip_signature": True, "bearer_token": "unused"})
    if provider is not None:
        return Login(config, provider)
    if hasattr(token, "refresh"):
        return Login(config, _google_tokens(token))
    if isinstance(token, Mapping):
        config["service_account_key"] = orjson.dumps(dict(token)).decode()
    elif token not in (None, "google_default", "cloud"):
        config["application_credentials" if os.path.isfile(token) else "bearer_token"] = str(token)
    name, value = _google_source(config)
    account = _google_account(name, value)
    native = account.get("type") in _KNOWN_TO_OBSTORE
    # obstore takes a user's login as `application_credentials` alone.
    if native and (name == "application_credentials" or account.get("type") != "authorized_user"):
        return Login(config | {_obstore_name("gs", name): value} if name else config)
    return Login(_without_sources(config), _google_tokens(_google_credentials(root, account)))


def google_provider(root: str, login: Login) -> Provider:
    """A provider of the login's tokens, for the requests that obstore does not send."""
    if login.provider is not None:
        return login.provider
    if "bearer_token" in login.config:
        return {"token": login.config["bearer_token"]}.copy
    account = _google_account(*_google_source(login.config))
    return _google_tokens(_google_credentials(root, account))


def _without_sources(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _GOOGLE_SOURCES}


def _google_source(config: Mapping[str, Any]) -> tuple[str, str]:
    """The setting with the credentials, and its value. Both are empty for the machine's account."""
    set_up = {name: os.environ.get(variable) for name, variable in _GOOGLE_SOURCES.items()}
    for values in (config, set_up):
        for name in _GOOGLE_SOURCES:
            if values.get(name):
                return name, str(values[name])
    usual = Path(os.environ.get("APPDATA", "") if os.name == "nt" else "~/.config", "gcloud")
    folder = Path(os.environ.get("CLOUDSDK_CONFIG") or usual).expanduser()
    file = folder / "application_default_credentials.json"
    return ("application_credentials", str(file)) if file.is_file() else ("", "")


def _google_account(name: str, value: str) -> dict[str, Any]:
    """The content of the credentials' JSON file, or nothing if it cannot be read."""
    if name in ("", "bearer_token"):
        return {}
    try:
        account = orjson.loads(value if name == "service_account_key" else Path(value).read_bytes())
    except (OSError, ValueError):  # obstore says what is wrong with it.
        return {}
    return account if isinstance(account, dict) else {}


def _google_credentials(root: str, account: dict[str, Any]) -> Any:
    purpose = f"Reading {root} with credentials of type {account.get('type', 'compute_engine')}"
    require("google.auth.transport.requests", extra="cloud", purpose=purpose)
    from google.auth import compute_engine, credentials, exceptions, load_credentials_from_dict

    if not account:
        return compute_engine.Credentials()
    try:
        with warnings.catch_warnings():
            # It warns of files from strangers, but this one is the user's own login.
            warnings.simplefilter("ignore", DeprecationWarning)
            # Given the scopes here, it would ask a server for the project's name.
            found, _ = load_credentials_from_dict(account)
    except (exceptions.GoogleAuthError, ValueError, TypeError, AttributeError) as error:
        raise ArgumentError(
            f"read: {root}: the Google credentials cannot be loaded ({scrubbed(error, account)}). "
            'For a public bucket, pass storage_options={"anonymous": True}.'
        ) from None
    return credentials.with_scopes_if_required(found, [_GOOGLE_SCOPE])


def _google_tokens(credentials: Any) -> Provider:
    """A provider that renews a token only once it has expired.

    obstore's own provider asks for a new token on each call, and imports private modules.
    """
    from google.auth.transport.requests import Request

    def token() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(Request())
        expiry = credentials.expiry
        return {"token": credentials.token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}

    return token


def azure_login(root: str, config: dict[str, Any]) -> Login:
    provider, set_up = config.pop("credential_provider", None), os.environ
    if "@" in root:  # abfss://container@account.dfs.core.windows.net
        config["account_name"] = root.partition("@")[2].partition(".")[0]
    config = _parse_connection_string(config.pop("connection_string", "")) | config
    shared = _parse_connection_string(set_up.get("AZURE_STORAGE_CONNECTION_STRING", ""))
    if _AZURE_LOGINS.isdisjoint(config) and _same_account(config, shared.get("account_name")):
        config = shared | config
    # This variable and its key are those of Azure's command line, which obstore does not read.
    account = set_up.get("AZURE_STORAGE_ACCOUNT")
    if name := set_up.get("AZURE_STORAGE_ACCOUNT_NAME") or account:
        config.setdefault("account_name", name)
    if provider is not None:
        return Login(config, provider)
    if _AZURE_LOGINS.isdisjoint(config) and not any(map(_AZURE_SECRET_VARIABLE.fullmatch, set_up)):
        if set_up.get("AZURE_STORAGE_KEY") and _same_account(config, account):
            config["account_key"] = set_up["AZURE_STORAGE_KEY"]
        elif _has_azure_cli() and not any(map(_AZURE_LOGIN_VARIABLE.fullmatch, set_up)):
            config["use_azure_cli"] = True
    if kind := next((kind for name, kind in _AZURE_SECRETS.items() if name in config), None):
        # Or else a key in the environment, which may be another account's, would come first.
        config.setdefault("credential_type", kind)
    return Login(config)


def _has_azure_cli() -> bool:
    folder = Path(os.environ.get("AZURE_CONFIG_DIR") or "~/.azure").expanduser()
    return folder.is_dir() and shutil.which("az") is not None


def _same_account(config: Mapping[str, Any], account: str | None) -> bool:
    return not account or config.get("account_name", account) == account


def _parse_connection_string(text: str) -> dict[str, Any]:
    """The settings in an Azure connection string."""
    parts = dict(part.strip().partition("=")[::2] for part in text.split(";"))
    config = {short: parts[name] for name, short in _CONNECTION_STRING.items() if name in parts}
    if "AccountName" in parts and parts.get("EndpointSuffix") not in (None, "core.windows.net"):
        scheme = parts.get("DefaultEndpointsProtocol", "https")
        host = f"{parts['AccountName']}.blob.{parts['EndpointSuffix']}"
        config.setdefault("endpoint", f"{scheme}://{host}")
    return config
