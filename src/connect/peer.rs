//! What a handler is told of its client.

use std::net::SocketAddr;

use crate::connect::tls::PeerIdentity;
use crate::link::shm::blocks::Audience;
use crate::link::{AttachmentBuffer, LinkKind};

/// The connection that a request came on. Handlers find it in the request's extensions.
///
/// ```
/// fn log_client<T>(request: &tonic::Request<T>) {
///     if let Some(peer) = request.extensions().get::<weir_rpc::Peer>() {
///         println!("{} over {}", peer.remote_addr, peer.link);
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// The client's end of the handshake's TCP socket.
    pub remote_addr: SocketAddr,
    /// The server's end.
    pub local_addr: SocketAddr,
    /// The link that carries the calls.
    pub link: LinkKind,
    /// Whether the connection's packets are encrypted and authenticated.
    pub is_encrypted: bool,
    /// Who the client has proved to be, under mutual TLS.
    pub identity: Option<PeerIdentity>,
    pub(crate) audience: Audience,
}

impl Peer {
    /// `len` zeros for an attachment to this client.
    ///
    /// Over `shm` the client may be able to read it from the start, so put nothing else in it.
    pub fn attachment_buffer(&self, len: usize) -> AttachmentBuffer {
        AttachmentBuffer::for_audience(len, self.audience)
    }

    /// Shows the peer to a handler, also in the form that `Request::remote_addr` looks for.
    pub(crate) fn add_to(&self, extensions: &mut http::Extensions) {
        extensions.insert(self.clone());
        #[cfg(feature = "grpc")]
        extensions.insert(tonic::transport::server::TcpConnectInfo {
            local_addr: Some(self.local_addr),
            remote_addr: Some(self.remote_addr),
        });
        #[cfg(all(feature = "grpc", feature = "tls"))]
        self.identity.iter().for_each(|identity| identity.add_to(extensions));
    }
}
