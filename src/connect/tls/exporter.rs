//! Derives the keys of a connection's packets from its TLS session.

use aws_lc_rs::aead;
use tokio_rustls::TlsStream;
use tokio_rustls::rustls::CipherSuite;

use crate::link::Stream;
use crate::link::sealing::{Seal, Secret};
use crate::protocol::Role;
use crate::units::Lane;

/// RFC 5705 leaves labels with this prefix to private use.
const EXPORTER_LABEL: &[u8] = b"EXPERIMENTAL weir/1 packets";

pub(super) fn role(stream: &TlsStream<Stream>) -> Role {
    match stream {
        TlsStream::Client(_) => Role::Client,
        TlsStream::Server(_) => Role::Server,
    }
}

/// Derives a secret for each lane and direction, for use with the AEAD that TLS has agreed on.
pub(super) fn export(stream: &TlsStream<Stream>) -> Result<Seal, String> {
    let algorithm = match stream.get_ref().1.negotiated_cipher_suite().map(|it| it.suite()) {
        Some(CipherSuite::TLS13_AES_128_GCM_SHA256) => &aead::AES_128_GCM,
        Some(CipherSuite::TLS13_AES_256_GCM_SHA384) => &aead::AES_256_GCM,
        Some(CipherSuite::TLS13_CHACHA20_POLY1305_SHA256) => &aead::CHACHA20_POLY1305,
        other => return Err(format!("the cipher suite {other:?} cannot protect packets")),
    };
    let secret = |sender: Role, lane: Lane| {
        let context = [u8::from(sender == Role::Server), lane.index() as u8];
        let (out, context) = (Secret::default(), Some(&context[..]));
        match stream {
            TlsStream::Client(it) => {
                it.get_ref().1.export_keying_material(out, EXPORTER_LABEL, context)
            }
            TlsStream::Server(it) => {
                it.get_ref().1.export_keying_material(out, EXPORTER_LABEL, context)
            }
        }
        .map_err(|error| format!("TLS yields no keys for the packets: {error}"))
    };
    let from =
        |sender| Ok::<_, String>([secret(sender, Lane::Short)?, secret(sender, Lane::Bulk)?]);
    let (client, server) = (from(Role::Client)?, from(Role::Server)?);
    Ok(match role(stream) {
        Role::Client => Seal::new(algorithm, client, server),
        Role::Server => Seal::new(algorithm, server, client),
    })
}
