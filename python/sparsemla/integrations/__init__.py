"""Integrations with model libraries and serving engines. Each imports its own only when it is used."""
