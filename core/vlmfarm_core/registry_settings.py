"""The operator's settings for webhooks and MLflow. Every process of a farm needs the same ones."""

import base64
import hashlib
import json
from typing import Annotated

from pydantic import BeforeValidator, Field, HttpUrl, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode

from vlmfarm_core.registries import Rule

MLFLOW = "mlflow"
_SHORTEST_KEY = 24


def _split_at_commas(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


Commas = BeforeValidator(_split_at_commas)
_Json = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


class RegistrySettings(BaseSettings):
    webhook_urls: Annotated[list[HttpUrl], NoDecode, Commas] = Field([], repr=False)
    webhook_secret: Annotated[list[str], NoDecode, Commas] = Field([], repr=False)
    mlflow_url: HttpUrl | None = Field(None, repr=False)
    mlflow_token: str | None = Field(None, repr=False, pattern=r"^[!-~]+$")
    mlflow_alias: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,255}$")
    mlflow_rules: Annotated[list[Rule], NoDecode, _Json] = []
    mlflow_webhook_secret: str | None = Field(None, min_length=16, repr=False)
    mlflow_artifacts_destination: str | None = None
    max_delivery_attempts: int = Field(500, ge=1)

    @field_validator("webhook_secret")
    @classmethod
    def _one_for_all_or_one_each(cls, secrets: list[str], info: ValidationInfo) -> list[str]:
        urls = info.data.get("webhook_urls", [])
        if urls and len(secrets) not in (1, len(urls)):
            raise ValueError("webhooks need one secret, or one for each of VLMFARM_WEBHOOK_URLS")
        if any(len(_signing_key(secret)) < _SHORTEST_KEY for secret in secrets):
            raise ValueError("a secret is whsec_ and the output of `openssl rand -base64 32`")
        return secrets

    @field_validator("mlflow_webhook_secret")
    @classmethod
    def _rules_need_a_secret(cls, secret: str | None, info: ValidationInfo) -> str | None:
        if info.data.get("mlflow_rules") and not (secret and info.data.get("mlflow_url")):
            raise ValueError("VLMFARM_MLFLOW_RULES needs both this and VLMFARM_MLFLOW_URL")
        return secret

    @field_validator("mlflow_alias")
    @classmethod
    def _not_reserved(cls, alias: str | None) -> str | None:
        if alias and (alias.lower() == "latest" or (alias[0] in "vV" and alias[1:].isdigit())):
            raise ValueError(f"MLflow reserves the alias {alias}")
        return alias

    @property
    def webhooks(self) -> dict[str, tuple[str, bytes]]:
        """Each address and its key, under a name that is safe to show: the rest of an address may hold a secret."""
        secrets = self.webhook_secret * len(self.webhook_urls)
        return {
            f"webhook {url.host} {hashlib.sha256(str(url).encode()).hexdigest()[:8]}": (str(url), _signing_key(secret))
            for url, secret in zip(self.webhook_urls, secrets, strict=False)
        }

    @property
    def delivery_targets(self) -> list[str]:
        return [*self.webhooks, *([MLFLOW] if self.mlflow_url else [])]


def _signing_key(secret: str) -> bytes:
    try:
        return base64.b64decode(secret.removeprefix("whsec_") + "==")
    except ValueError:
        return b""
