"""A federation's certificates and keys: a folder for the server, and one for each site."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import tomli_w
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from fedglad.config.files import FORMAT, read_config
from fedglad.core.errors import InputError
from fedglad.core.files import atomic_folder, read_text

SERVER = "server"
VALID_DAYS = 825
MOST_SILOS = 500
_MAX_KEY_BYTES = 1 << 20
_SIGNING_CERTIFICATES = 5  # its bit among a key's nine uses (RFC 5280, 4.2.1.3)
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]{0,252})):([0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @staticmethod
    def parse(text: object) -> "Address":
        match = _ADDRESS.fullmatch(str(text).strip())
        if not match or not 0 < int(match[3]) < 65536:
            raise InputError(f"Cannot read the address {text!r}. Write HOST:PORT, such as example.org:8443.")
        return Address(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def listening(self) -> "Address":
        """Where a server with this address listens: on every interface, unless the address is loopback's."""
        if self.ip and self.ip.is_loopback:
            return self
        everywhere = "::" if ":" in self.host else "0.0.0.0"
        return Address("127.0.0.1" if self.host.lower() == "localhost" else everywhere, self.port)


@dataclass(frozen=True)
class ServerKeys:
    folder: Path
    listen: Address
    authority: Path
    certificate: Path
    key: Path
    silos: dict[str, ec.EllipticCurvePublicKey]
    """By name, in alphabetical order."""

    @staticmethod
    def read(folder: Path | None) -> "ServerKeys":
        config, authority, certificate, key = _files(
            folder, "server.toml", "ca.crt", "server.crt", "server.key"
        )
        _check_certificate(certificate)
        silos = {path.stem: _public_key(path) for path in sorted(config.parent.glob("silos/[!.]*.pub"))}
        _check_names(list(silos))
        if len({key.public_numbers() for key in silos.values()}) < len(silos):
            raise InputError(f"Two silos in {config.parent / 'silos'} have the same key. Give each its own.")
        listen = Address.parse(read_config(config).get("listen"))
        return ServerKeys(config.parent, listen, authority, certificate, key, silos)


@dataclass(frozen=True)
class SiteKeys:
    server: Address
    authority: Path
    key: Path

    @staticmethod
    def read(folder: Path | None) -> "SiteKeys":
        config, authority, key = _files(folder, "silo.toml", "ca.crt", "silo.key")
        _check_certificate(authority)
        return SiteKeys(Address.parse(read_config(config).get("server")), authority, key)


def make_keys(out: Path, address: Address, names: Sequence[str]) -> None:
    """The authority's own key is never stored, so no other server can ever be certified."""
    _check_names(names)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty, and keys are never overwritten. Choose another --out.")
    authority, certificate, key = _certificates(address)
    files = {
        f"{SERVER}/server.toml": _toml(listen=address.listening),
        f"{SERVER}/ca.crt": authority,
        f"{SERVER}/server.crt": certificate,
        f"{SERVER}/server.key": key,
    }
    for name in names:
        own = ec.generate_private_key(ec.SECP384R1())
        files |= {
            f"{name}/silo.toml": _toml(server=address),
            f"{name}/ca.crt": authority,
            f"{name}/silo.key": own.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
            f"{SERVER}/silos/{name}.pub": own.public_key().public_bytes(
                Encoding.OpenSSH, PublicFormat.OpenSSH
            ),
        }
    with atomic_folder(out, 0o700) as scratch:
        for name, content in files.items():
            (scratch / name).parent.mkdir(mode=0o700, exist_ok=True)
            (scratch / name).touch(mode=0o600)
            (scratch / name).write_bytes(content)


def _toml(**addresses: Address) -> bytes:
    return tomli_w.dumps({"format": FORMAT} | {name: str(one) for name, one in addresses.items()}).encode()


def _certificates(address: Address) -> tuple[bytes, bytes, bytes]:
    """The authority's certificate, the server's, and the server's key. The proxy knows it as localhost."""
    signer, own = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    now = datetime.now(UTC)

    def certify(role: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=fedglad authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=fedglad {role}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=VALID_DAYS - 1),
        )
        own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        for extension in (*extensions, own_id, signer_id):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(*(use == _SIGNING_CERTIFICATES for use in range(9)))
    public = x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host)
    hosts = [public, x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    serves = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        certify("authority", signer, x509.BasicConstraints(True, 0), signs_certificates),
        certify("server", own, x509.SubjectAlternativeName(dict.fromkeys(hosts)), serves),
        own.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _files(folder: Path | None, *names: str) -> list[Path]:
    party = "the server's" if "server.toml" in names else "this site's"
    remedy = f"Give --keys {party} folder, which `fedglad silo keys` makes."
    if folder is None:
        raise InputError(f"There are no keys. {remedy}")
    paths = [folder.absolute() / name for name in names]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise InputError(f"{folder} has no {missing[0]}. {remedy}")
    return paths


def _check_names(names: Sequence[str]) -> None:
    if not 0 < len(names) <= MOST_SILOS:
        raise InputError(f"A federation needs from 1 to {MOST_SILOS} silos, and has {len(names)}.")
    folded = [SERVER, *(name.lower() for name in names)]
    for name in names:
        if not _NAME.fullmatch(name) or folded.count(name.lower()) > 1:
            raise InputError(
                f"A silo cannot be called {name!r}. Give each a name of its own, other than {SERVER}, of "
                "up to 40 letters, digits, - and _."
            )


def _check_certificate(path: Path) -> None:
    try:
        expiry = x509.load_pem_x509_certificate(read_text(path, _MAX_KEY_BYTES).encode()).not_valid_after_utc
    except ValueError:
        raise InputError(f"{path} is not a PEM certificate. Copy it again.") from None
    if expiry < datetime.now(UTC):
        raise InputError(f"{path} expired on {expiry:%Y-%m-%d}. Make new keys with `fedglad silo keys`.")


def _public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(read_text(path, _MAX_KEY_BYTES).strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not an ECDSA public key. Make one with: ssh-keygen -t ecdsa -b 384")
    return key
