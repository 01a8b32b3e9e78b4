from agent.config.strict import StrictModel
from agent.config.yaml_file import SettingPath


class DashboardSettings(StrictModel):
    host: str = "127.0.0.1"
    cert_file: SettingPath | None = None
    key_file: SettingPath | None = None
    plain_http: bool = False
