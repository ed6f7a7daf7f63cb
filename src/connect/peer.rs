//! What a handler is told of its client.

use std::net::SocketAddr;

use crate::connect::tls::PeerIdentity;
use crate::link::shm::blocks::Audience;
use crate::link::{AttachmentBuffer, LinkKind};

/// The connection that a request came on. Handlers find it in the request's extensions, and native
/// ones if their service [asks for it](crate::native::Service::with_peer), has an interceptor, or is
/// under layers.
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

    /// The extensions that `Request::remote_addr` and `peer_certs` look for. Cloning them for each
    /// request is quicker than making them.
    pub(crate) fn connect_info(&self) -> http::Extensions {
        #[cfg_attr(
            not(feature = "grpc"),
            expect(unused_mut, reason = "tonic then has no such types")
        )]
        let mut extensions = http::Extensions::new();
        #[cfg(feature = "grpc")]
        extensions.insert(tonic::transport::server::TcpConnectInfo {
            local_addr: Some(self.local_addr),
            remote_addr: Some(self.remote_addr),
        });
        #[cfg(all(feature = "grpc", feature = "tls"))]
        self.identity.iter().for_each(|identity| identity.add_to(&mut extensions));
        extensions
    }

    /// The same with the peer itself.
    pub(crate) fn extensions(&self) -> http::Extensions {
        let mut extensions = self.connect_info();
        extensions.insert(self.clone());
        extensions
    }
}
