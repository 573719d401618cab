"""MLflow and PostHog. Neither package is imported until its setting turns it on."""
