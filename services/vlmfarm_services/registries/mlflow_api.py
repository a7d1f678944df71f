"""MLflow's REST API."""

from typing import Any

import httpx

from vlmfarm_core.settings import Settings
from vlmfarm_services.registries.target import TIMEOUT_SECONDS, DeliveryError

# A request that got no answer may still be at work in the server.
_SECONDS_AFTER_SILENCE = 60


class MlflowError(DeliveryError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"MLflow answered {code}: {message}", final=code == "INVALID_PARAMETER_VALUE")
        self.code = code


class MlflowApi:
    def __init__(self, settings: Settings) -> None:
        self._client = httpx.Client(
            base_url=f"{str(settings.mlflow_url).rstrip('/')}/api/2.0/mlflow/",
            headers={"Authorization": f"Bearer {settings.mlflow_token}"} if settings.mlflow_token else {},
            timeout=TIMEOUT_SECONDS,
        )

    def call(self, method: str, path: str, **fields: Any) -> dict[str, Any]:
        query, body = (fields, None) if method == "GET" else (None, fields)
        try:
            answer = self._client.request(method, path, params=query, json=body)
        except httpx.HTTPError as error:
            unsure = method != "GET" and isinstance(error, httpx.ReadTimeout)
            message = f"No answer from MLflow: {str(error) or type(error).__name__}"
            raise DeliveryError(message, wait_seconds=_SECONDS_AFTER_SILENCE * unsure) from error
        try:
            content = dict(answer.json())
        except ValueError, TypeError:
            unsure = method != "GET" and answer.status_code == httpx.codes.GATEWAY_TIMEOUT
            message = f"MLflow answered HTTP {answer.status_code}, without JSON"
            if answer.status_code == httpx.codes.FORBIDDEN:
                message += ". Is the host of VLMFARM_MLFLOW_URL among the server's --allowed-hosts?"
            raise DeliveryError(message, wait_seconds=_SECONDS_AFTER_SILENCE * unsure) from None
        if not answer.is_success:
            raise MlflowError(content.get("error_code", f"HTTP {answer.status_code}"), content.get("message", ""))
        return content

    def close(self) -> None:
        self._client.close()
