"""What the settings are, and where they are read from."""

from forebay.settings.loading import PREFIX, load_client_settings, load_server, load_settings, set_flags
from forebay.settings.schema import (
    AdmissionSettings,
    BreakerSettings,
    CapacitySettings,
    FleetSettings,
    HttpSettings,
    RecordSettings,
    RetrySettings,
    RoutingSettings,
    ServerSettings,
    Settings,
    TenantLimits,
)
from forebay.settings.values import DNS_PREFIX, FLEET_PREFIX, LANES, SIZERS, signing_key
