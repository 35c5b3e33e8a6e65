"""The operator's secrets: one from which signatures and servers' keys derive, and its webhook's certificate."""

import base64
import hmac
import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from forebay.errors import ConfigurationError
from forebay.fleet.kube import NAMESPACE, SECRET, Kube

_NAME = "operator-keys"
_HOST = f"operator.{NAMESPACE}.svc"


class Keys(NamedTuple):
    root: bytes
    certificate: bytes
    private_key: bytes

    def derive(self, *parts: str) -> str:
        return hmac.digest(self.root, "\n".join(parts).encode(), "sha256").hex()

    def server_key(self, endpoint_uid: str) -> str:
        """Return an endpoint's key. Each has its own, so a tenant that reads its pods' variables can call no
        other's."""
        return self.derive("server", endpoint_uid)


async def load_keys(kube: Kube) -> Keys:
    """Read the keys, and make them at the first start."""
    found = await kube.get(SECRET, _NAME, NAMESPACE)
    if found is None:
        made = Keys(secrets.token_bytes(32), *_certificate())
        data = {name: base64.b64encode(value).decode() for name, value in made._asdict().items()}
        found = await kube.create(SECRET.new(_NAME, NAMESPACE, data=data))
    try:
        return Keys._make(base64.b64decode(found["data"][name]) for name in Keys._fields)
    except KeyError as error:
        raise ConfigurationError(f"The Secret {_NAME} in {NAMESPACE} has no {error}") from None


def _certificate() -> tuple[bytes, bytes]:
    """Make the webhook's certificate. Only the hub's API server trusts it and nothing renews it, so it is
    long-lived."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _HOST)])
    hosts = x509.SubjectAlternativeName([x509.DNSName(_HOST), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=30 * 365))
        .add_extension(hosts, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private
