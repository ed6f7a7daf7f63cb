//! TLS 1.3 with rustls, from the user's settings to an encrypted socket.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::{fmt, io};

use ring::digest;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::crypto::ring::cipher_suite;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig, version::TLS13};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::explain::explain;
use super::{Alpn, Certificate, ClientTlsConfig, Identity, Rejected, ServerTlsConfig, Socket};
use crate::link::Stream;
use crate::protocol::Role;
use crate::{Error, LinkKind};

/// The first byte of a record that holds a `ClientHello`.
const HANDSHAKE_RECORD: u8 = 22;
/// In the server's order of preference.
const SERVED: &[Alpn] = &[
    Alpn::WEIR,
    #[cfg(feature = "grpc")]
    Alpn::HTTP2,
];

pub(crate) struct Connector {
    tls: TlsConnector,
    name: Option<ServerName<'static>>,
    pub(super) unencrypted: Vec<LinkKind>,
    /// Stands for all the settings, so that channels which were built apart share a connection.
    fingerprint: Vec<u8>,
}

impl Connector {
    pub(super) fn new(settings: &ClientTlsConfig) -> Result<Self, Error> {
        if settings.authorities.is_empty() {
            return Err(invalid("it trusts no server; add a ca_certificate"));
        }
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(invalid)?
            .with_root_certificates(roots(&settings.authorities)?);
        let mut config = match settings.identity.as_ref().map(parse_identity).transpose()? {
            Some((chain, key)) => {
                builder.with_client_auth_cert(chain, key).map_err(bad_identity)?
            }
            None => builder.with_no_client_auth(),
        };
        config.resumption = Resumption::disabled();
        Ok(Self {
            tls: Arc::new(config).into(),
            name: settings.domain_name.as_deref().map(server_name).transpose().map_err(invalid)?,
            unencrypted: named_links(&settings.unencrypted)?,
            fingerprint: fingerprint(settings),
        })
    }

    pub(super) async fn connect(
        &self,
        socket: Stream,
        host: &str,
        offers: &[Alpn],
    ) -> io::Result<Socket> {
        let refusal = |cause| io::Error::new(io::ErrorKind::InvalidData, cause);
        let name = self.name.clone().map_or_else(|| server_name(host), Ok).map_err(refusal)?;
        let connecting = self.tls.with_alpn(names(offers)).connect(name, socket);
        let stream = connecting.await.map_err(|error| explain(error, Role::Client))?;
        let socket = Socket::Tls(Box::new(stream.into()));
        if !offers.iter().any(|&offer| socket.has_agreed_on(offer)) {
            return Err(refusal("the server speaks TLS, but not Weir inside it".into()));
        }
        Ok(socket)
    }
}

impl PartialEq for Connector {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Eq for Connector {}

impl Hash for Connector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").field("name", &self.name).finish_non_exhaustive()
    }
}

pub(crate) struct Acceptor {
    tls: TlsAcceptor,
    pub(super) unencrypted: Vec<LinkKind>,
}

impl Acceptor {
    pub(super) fn new(settings: &ServerTlsConfig) -> Result<Self, Error> {
        let identity = settings.identity.as_ref();
        let (chain, key) =
            parse_identity(identity.ok_or_else(|| invalid("a server needs an identity"))?)?;
        let verifier = match &settings.client_authority {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(authority) => {
                let roots = Arc::new(roots([authority])?);
                let mut verifier = WebPkiClientVerifier::builder_with_provider(roots, provider());
                if settings.client_auth_optional {
                    verifier = verifier.allow_unauthenticated();
                }
                verifier.build().map_err(invalid)?
            }
        };
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(invalid)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(bad_identity)?;
        config.alpn_protocols = names(SERVED);
        // A ticket would reach a bulk socket after its client has left TLS.
        config.send_tls13_tickets = 0;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Self { tls: Arc::new(config).into(), unencrypted: named_links(&settings.unencrypted)? })
    }

    pub(super) async fn accept(&self, mut socket: Stream) -> Result<Socket, Rejected> {
        let mut first = [0];
        match socket.peek(&mut first).await {
            Ok(0) | Err(_) => return Err(Rejected::Left),
            Ok(_) if first != [HANDSHAKE_RECORD] => return Err(Rejected::Plaintext(socket)),
            Ok(_) => {}
        }
        match self.tls.accept(socket).into_fallible().await {
            Ok(stream) => Ok(Socket::Tls(Box::new(stream.into()))),
            Err((error, socket)) => Err(Rejected::Failed(socket, explain(error, Role::Server))),
        }
    }
}

/// Not the process's default, which the program may have set to suit something else.
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    // rustls deprecates ring for its lack of post-quantum key exchange, as the manual says.
    #[allow(deprecated)]
    let ring = rustls::crypto::ring::default_provider();
    Arc::new(CryptoProvider { cipher_suites, ..ring })
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::config(format!("invalid TLS configuration: {cause}"))
}

fn bad_identity(error: rustls::Error) -> Error {
    match error {
        rustls::Error::InconsistentKeys(_) => {
            invalid("the identity's private key does not belong to its first certificate")
        }
        other => invalid(format!("the identity cannot be used: {other}")),
    }
}

/// The parser's own message would quote the text, which may be a key.
fn bad_pem(what: &str, error: &pem::Error) -> Error {
    match error {
        pem::Error::NoItemsFound => invalid(format!("the text given as {what} has none in PEM")),
        _ => invalid(format!("the PEM text given as {what} is damaged")),
    }
}

fn parse_certificates(what: &str, text: &Certificate) -> Result<Chain, Error> {
    match CertificateDer::pem_slice_iter(&text.pem).collect::<Result<Chain, _>>() {
        Ok(chain) if chain.is_empty() => Err(bad_pem(what, &pem::Error::NoItemsFound)),
        parsed => parsed.map_err(|error| bad_pem(what, &error)),
    }
}

type Chain = Vec<CertificateDer<'static>>;

fn parse_identity(identity: &Identity) -> Result<(Chain, PrivateKeyDer<'static>), Error> {
    let chain = parse_certificates("the identity's certificate", &identity.chain)?;
    let key = PrivateKeyDer::from_pem_slice(&identity.key);
    Ok((chain, key.map_err(|error| bad_pem("the identity's unencrypted private key", &error))?))
}

fn roots<'a>(texts: impl IntoIterator<Item = &'a Certificate>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    for text in texts {
        // A system's bundle may hold a few that webpki cannot read.
        let (added, _) =
            roots.add_parsable_certificates(parse_certificates("a CA certificate", text)?);
        if added == 0 {
            return Err(invalid("a CA certificate is not valid X.509"));
        }
    }
    Ok(roots)
}

fn server_name(name: &str) -> Result<ServerName<'static>, String> {
    ServerName::try_from(name.to_owned()).map_err(|_| {
        format!("no certificate can have the name {name:?}; set domain_name to one that it has")
    })
}

/// `Auto` would let a fall back to another link lift the encryption too.
fn named_links(links: &[LinkKind]) -> Result<Vec<LinkKind>, Error> {
    match links.contains(&LinkKind::Auto) {
        true => Err(invalid("unencrypted_on needs a link by name, not auto")),
        false => Ok(links.into()),
    }
}

fn names(protocols: &[Alpn]) -> Vec<Vec<u8>> {
    protocols.iter().map(|protocol| protocol.0.into()).collect()
}

fn fingerprint(settings: &ClientTlsConfig) -> Vec<u8> {
    let ClientTlsConfig { domain_name, authorities, identity, unencrypted } = settings;
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut add = |field: u8, bytes: &[u8]| {
        hash.update(&[field]);
        hash.update(&bytes.len().to_le_bytes());
        hash.update(bytes);
    };
    domain_name.iter().for_each(|name| add(0, name.as_bytes()));
    authorities.iter().for_each(|authority| add(1, &authority.pem));
    // rustls has checked that the key is this certificate's.
    identity.iter().for_each(|identity| add(2, &identity.chain.pem));
    unencrypted.iter().for_each(|link| add(3, link.name().as_bytes()));
    hash.finish().as_ref().into()
}
