"""The server, and the services that watch runs."""

from pydantic import ByteSize, SecretStr

from fleet_rlm.config.concern import Concern, Key, Url, variable
from fleet_rlm.config.providers import DeploymentSettings
from fleet_rlm.config.storage import HomeSettings, StorageSettings


class ServerSettings(StorageSettings, DeploymentSettings):
    """Who may use the server, and where it keeps its data."""

    token: Key | None = variable("FLEET_RLM_TOKEN")
    jwt_secret: SecretStr | None = variable("FLEET_RLM_JWT_SECRET")
    jwks_url: Url | None = variable("FLEET_RLM_JWKS_URL")
    jwt_issuer: str | None = variable("FLEET_RLM_JWT_ISSUER")
    jwt_audience: str | None = variable("FLEET_RLM_JWT_AUDIENCE")
    jwt_tenant_claim: str = variable("FLEET_RLM_JWT_TENANT_CLAIM", default="tid")
    allowed_origins: str | None = variable("FLEET_RLM_ALLOWED_ORIGINS")
    allowed_hosts: str | None = variable("FLEET_RLM_ALLOWED_HOSTS")
    max_upload_bytes: ByteSize | None = variable("FLEET_RLM_MAX_UPLOAD")
    upload_quota_bytes: ByteSize | None = variable("FLEET_RLM_UPLOAD_QUOTA")


class MlflowSettings(HomeSettings):
    """Whether runs are traced in MLflow, and where."""

    mlflow_enabled: bool = variable("MLFLOW_ENABLED", default=False)
    mlflow_tracking_uri: str | None = variable("MLFLOW_TRACKING_URI")
    mlflow_experiment: str = variable("MLFLOW_EXPERIMENT", default="fleet-rlm")
    mlflow_auto_start: bool = variable("MLFLOW_AUTO_START", default=False)


class PostHogSettings(Concern):
    """Whether model calls are reported to PostHog, and where."""

    posthog_enabled: bool = variable("POSTHOG_ENABLED", default=False)
    posthog_api_key: Key | None = variable("POSTHOG_API_KEY")
    posthog_host: Url | None = variable("POSTHOG_HOST")
    posthog_capture_content: bool = variable("POSTHOG_CAPTURE_CONTENT", default=False)
