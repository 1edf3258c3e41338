"""TurboQuant: an unchanged dense model, plus a JSON sidecar of KV-cache settings."""
