"""What travels over MQTT, and the words in which pages and reports show it."""
