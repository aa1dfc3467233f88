"""TLS certificates for a fleet's broker: the fleet's own authority, and a check of any certificate before it is used.

The fleet's certificates are valid from 1970 and never expire. A board with no clock starts in 1970, and one whose token
had run out could only be mended by hand.
"""

import ssl
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedge_core.errors import FedgeError

FOR_EVER = datetime(1970, 1, 1), datetime(9999, 12, 31, 23, 59, 59)  # the latter is RFC 5280's word for no expiry
AUTHORITY = "fedge"  # short, as every token carries it


def new_authority() -> tuple[bytes, bytes]:
    """Its certificate in DER, and its key in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    certificate = (
        _draft(AUTHORITY, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, SHA256())
    )
    return certificate.public_bytes(Encoding.DER), _pem(key)


def issue(authority_key: bytes, hosts: Sequence[str]) -> tuple[bytes, bytes]:
    """A server's certificate and key, in PEM."""
    signer, key = load_pem_private_key(authority_key, None), ec.generate_private_key(ec.SECP256R1())
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    certificate = (
        _draft("fedge broker", key)
        .add_extension(x509.SubjectAlternativeName(map(_named, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .sign(signer, SHA256())
    )
    return certificate.public_bytes(Encoding.PEM), _pem(key)


def check_server(cert: Path, key: Path, trust: bytes | None, hosts: Sequence[str]) -> None:
    """Shake hands in memory, as a board will over the network."""
    serving, connecting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cadata=trust)
    try:
        serving.load_cert_chain(cert, key, password="")  # or OpenSSL would prompt for one
    except ssl.SSLError:
        raise FedgeError(
            f"{cert} and {key} must be a certificate and its own key, in PEM format and with no passphrase"
        ) from None
    for host in hosts:
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = connecting.wrap_bio(down, up, server_hostname=host), serving.wrap_bio(up, down, True)
        try:
            for end in client, server, client:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            raise FedgeError(
                f"boards would not trust {cert} as {host} ({error.verify_message.rstrip('.')}); give the --host that "
                "it was issued for, any intermediate certificates in the same file, and --ca FILE for a private CA"
            ) from None


def _draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    issuer, own = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]) for name in (AUTHORITY, subject))
    return x509.CertificateBuilder(issuer, own, key.public_key(), x509.random_serial_number(), *FOR_EVER)


def _named(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
