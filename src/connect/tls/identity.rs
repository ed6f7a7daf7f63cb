//! Who a client has proved to be.

use std::fmt;
use std::sync::Arc;

#[cfg(all(feature = "grpc", feature = "tls"))]
use tonic::transport::server::{Connected, TcpConnectInfo, TlsConnectInfo};

/// The certificate that a client has shown under mutual TLS, which the server has verified.
#[derive(Clone)]
pub struct PeerIdentity(Arc<Verified>);

struct Verified {
    chain: Vec<Vec<u8>>,
    dns_names: Vec<String>,
    uri_names: Vec<String>,
    /// Only a live TLS stream can make this.
    #[cfg(all(feature = "grpc", feature = "tls"))]
    for_tonic: TlsConnectInfo<TcpConnectInfo>,
}

impl PeerIdentity {
    #[cfg(feature = "tls")]
    pub(super) fn of(
        stream: &tokio_rustls::server::TlsStream<crate::link::Stream>,
    ) -> Option<Self> {
        let chain = stream.get_ref().1.peer_certificates()?;
        let own = chain.first().and_then(|der| webpki::EndEntityCert::try_from(der).ok());
        Some(Self(Arc::new(Verified {
            chain: chain.iter().map(|der| der.to_vec()).collect(),
            dns_names: own.iter().flat_map(|it| it.valid_dns_names()).map(Into::into).collect(),
            uri_names: own.iter().flat_map(|it| it.valid_uri_names()).map(Into::into).collect(),
            #[cfg(feature = "grpc")]
            for_tonic: stream.connect_info(),
        })))
    }

    /// Adds what `Request::peer_certs` looks for.
    #[cfg(all(feature = "grpc", feature = "tls"))]
    pub(crate) fn add_to(&self, extensions: &mut http::Extensions) {
        extensions.insert(self.0.for_tonic.clone());
    }

    /// The DNS names among the certificate's subject alternative names.
    pub fn dns_names(&self) -> impl Iterator<Item = &str> {
        self.0.dns_names.iter().map(String::as_str)
    }

    /// The URIs among the certificate's subject alternative names, such as a SPIFFE ID.
    pub fn uri_names(&self) -> impl Iterator<Item = &str> {
        self.0.uri_names.iter().map(String::as_str)
    }

    /// The certificates in DER, as the client sent them. The first is its own. The rest are only
    /// its suggestions for a path to the authority, so base no decision on them.
    pub fn certificates(&self) -> impl Iterator<Item = &[u8]> {
        self.0.chain.iter().map(Vec::as_slice)
    }
}

impl PartialEq for PeerIdentity {
    fn eq(&self, other: &Self) -> bool {
        self.0.chain == other.0.chain
    }
}

impl Eq for PeerIdentity {}

#[cfg(all(feature = "grpc", feature = "tls"))]
impl Connected for crate::link::Stream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo { local_addr: self.local_addr().ok(), remote_addr: self.peer_addr().ok() }
    }
}

impl fmt::Debug for PeerIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.dns_names()).entries(self.uri_names()).finish()
    }
}
