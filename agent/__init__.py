"""The runtime: from a capture folder to results on MQTT."""
