"""The central web page. It knows the stations only through MQTT."""
