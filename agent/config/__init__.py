"""The configuration, a module for each section. docs/configuration.md explains each key."""

from agent.config.station import Config, load_config

__all__ = ["Config", "load_config"]
