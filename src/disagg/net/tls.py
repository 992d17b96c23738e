"""Reads the files of `security.tls` into credentials for gRPC and HTTPS."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from disagg.config.schema import TlsConfig
from disagg.errors import SettingError


@dataclass(frozen=True)
class TlsCredentials:
    server: grpc.ServerCredentials
    channel: grpc.ChannelCredentials


def load_credentials(tls: TlsConfig) -> TlsCredentials:
    """Raises a SettingError that names the file at fault. gRPC itself would only fail to bind, or to connect."""
    certificate = _read_certificate("security.tls.certificate", tls.certificate)
    key = _read_key(tls)
    authority = _read_certificate("security.tls.authority", tls.authority or tls.certificate)
    server = grpc.ssl_server_credentials(
        [(key, certificate)],
        root_certificates=authority if tls.mutual else None,
        require_client_auth=tls.mutual,
    )
    channel = grpc.ssl_channel_credentials(root_certificates=authority, private_key=key, certificate_chain=certificate)
    return TlsCredentials(server, channel)


def server_context(tls: TlsConfig) -> ssl.SSLContext:
    """For serving HTTPS. Raises a SettingError that names the file at fault."""
    load_credentials(tls)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(Path(tls.certificate).expanduser(), Path(tls.key).expanduser())
    if tls.mutual:
        context.load_verify_locations(Path(tls.authority or tls.certificate).expanduser())
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_context(tls: TlsConfig) -> ssl.SSLContext:
    """For calling a worker over HTTPS. Raises a SettingError that names the file at fault."""
    load_credentials(tls)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(Path(tls.authority or tls.certificate).expanduser())
    context.load_cert_chain(Path(tls.certificate).expanduser(), Path(tls.key).expanduser())
    return context


def _read_certificate(setting: str, file: str) -> bytes:
    path = Path(file).expanduser()
    certificate = _read(setting, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(path)
    except ssl.SSLError:
        raise SettingError(setting, f"{path} is not a certificate in PEM format.") from None
    return certificate


def _read_key(tls: TlsConfig) -> bytes:
    setting = "security.tls.key"
    path = Path(tls.key).expanduser()
    key = _read(setting, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(Path(tls.certificate).expanduser(), path, password="")
    except ssl.SSLError:
        raise SettingError(setting, f"{path} is not the certificate's unencrypted key in PEM format.") from None
    return key


def _read(setting: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SettingError(setting, f"cannot read {path}: {error.strerror}.") from None
