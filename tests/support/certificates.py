"""A certificate authority for tests, whose files go in one folder."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder, name="authority", parent=None):
        self._folder, self._name = Path(folder), name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file = self._folder / f"{name}.pem"
        signed = (parent or self)._sign(name, self._key, x509.BasicConstraints(True, None), 1)
        self.file.write_bytes(signed)

    def issue(self, *hosts, days=1):
        """Returns the files of a server's certificate and key. Negative `days` have run out."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([_alternative_name(host) for host in hosts])
        stem = self._folder / f"{self._name}-{x509.random_serial_number():x}"
        cert_file, key_file = stem.with_suffix(".pem"), stem.with_suffix(".key")
        cert_file.write_bytes(self._sign("server", key, names, days))
        unlocked = serialization.NoEncryption()
        key_file.write_bytes(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, unlocked))
        return cert_file, key_file

    def flags(self, *hosts, days=1):
        """The same, as flags of `gangline serve`."""
        cert_file, key_file = self.issue(*hosts, days=days)
        return "--tls-cert", str(cert_file), "--tls-key", str(key_file)

    def _sign(self, subject, key, extension, days):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            _name(self._name),
            _name(subject),
            key.public_key(),
            x509.random_serial_number(),
            now - datetime.timedelta(days=10),
            now + datetime.timedelta(days=days),
        )
        signed = builder.add_extension(extension, critical=True).sign(self._key, hashes.SHA256())
        return signed.public_bytes(_PEM)


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _alternative_name(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
