"""What the settings are, and where they are read from."""

from forebay.settings.loading import PREFIX, load_server, load_settings, set_flags, setting_names
from forebay.settings.schema import (
    DNS_PREFIX,
    LANES,
    SIZERS,
    AdmissionSettings,
    BreakerSettings,
    CapacitySettings,
    HttpSettings,
    RecordSettings,
    RoutingSettings,
    ServerSettings,
    Settings,
)

__all__ = [
    "DNS_PREFIX",
    "LANES",
    "PREFIX",
    "SIZERS",
    "AdmissionSettings",
    "BreakerSettings",
    "CapacitySettings",
    "HttpSettings",
    "RecordSettings",
    "RoutingSettings",
    "ServerSettings",
    "Settings",
    "load_server",
    "load_settings",
    "set_flags",
    "setting_names",
]
