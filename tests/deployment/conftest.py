from tests.support.broker import mosquitto

__all__ = ["mosquitto"]
