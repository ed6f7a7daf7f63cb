//! Sets up connections that pass through the hosts' multiplexers.
//!
//! The handshake is still between the two processes. In it the server gives the client a ticket
//! from its own multiplexer, which the client's multiplexer shows there. So a session can only
//! lead to the process that really listens on the port, and that has accepted this client.

pub(crate) mod control;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use self::control::{Ask, Request, Response, Tunnel};
use super::connection::Connection;
use super::handshake::{STEP_TIMEOUT, step};
use crate::link::mux::MuxLink;
use crate::link::shm::Duct;
use crate::link::{LinkKind, Token};
use crate::protocol::CloseReason;
use crate::text::printable;

/// How often a server looks for a multiplexer that has gone.
const REGISTER_INTERVAL: Duration = Duration::from_millis(250);

/// Makes one request of the multiplexer at `path`.
pub(crate) async fn ask(path: &Path, ask: Ask) -> Result<(UnixStream, Response), String> {
    let asking = async {
        let mut socket = loop {
            match UnixStream::connect(path).await {
                // Its backlog is full.
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    sleep(Duration::from_millis(1)).await;
                }
                socket => {
                    break socket.map_err(|error| format!("{error}; is `weir mux` running?"))?;
                }
            }
        };
        // A stranger is refused unheard, and the refusal says more than the failed write would.
        let _ = control::write(&mut socket, &Request { ask: Some(ask) }).await;
        response(&mut socket).await.map(|response| (socket, response))
    };
    let late = |_| Err(format!("no answer in {STEP_TIMEOUT:?}"));
    let outcome = timeout(STEP_TIMEOUT, asking).await.unwrap_or_else(late);
    outcome.map_err(|cause| format!("the multiplexer at {path:?}: {cause}"))
}

async fn response(socket: &mut UnixStream) -> Result<Response, String> {
    let response: Response = control::read(socket).await?;
    match &response.refusal[..] {
        "" => Ok(response),
        refusal => Err(printable(refusal)),
    }
}

/// Keeps a server's port registered, also across restarts of the multiplexer.
pub(super) async fn stay_registered(path: Option<&Path>, port: u16) -> Infallible {
    let Some(path) = path else { return std::future::pending().await };
    let mut has_warned = false;
    loop {
        match ask(path, Ask::Register(port.into())).await {
            Ok((mut socket, _)) => {
                tracing::info!(?path, port, "registered with the multiplexer");
                has_warned = false;
                let _ = socket.read_u8().await;
            }
            Err(cause) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(cause, port, "cannot register; trying until it works");
            }
            Err(_) => {}
        }
        sleep(REGISTER_INTERVAL).await;
    }
}

/// A session that leads to the peer. Nothing is sent on it until it is [used](Self::carry).
pub(super) struct Session {
    secret: Token,
    handle: u64,
    pub(super) link: LinkKind,
    pub(super) reason: String,
    pub(super) is_encrypted: bool,
}

impl Session {
    fn new(secret: Token, response: Response) -> Self {
        Self {
            secret,
            handle: response.session,
            link: response.link.parse().unwrap_or_default(),
            reason: printable(&response.reason),
            is_encrypted: response.is_encrypted,
        }
    }

    /// Gives the session to the connection, which ends it on closing. Closes that, and fails, if
    /// the trunk is not on the link that is `wanted`, or is not encrypted and `needs_encryption`.
    pub(super) fn carry(
        &self,
        connection: &Connection,
        wanted: LinkKind,
        needs_encryption: bool,
    ) -> Result<(), String> {
        let &Self { link, is_encrypted, ref reason, .. } = self;
        let verdict = if wanted != LinkKind::Auto && wanted != link {
            Err(format!("no {wanted}: the multiplexers are connected over {link} ({reason})"))
        } else if needs_encryption && !is_encrypted {
            Err("TLS is required, and the multiplexers do not encrypt; give them certificates"
                .into())
        } else {
            Ok(())
        };
        // Under one lock, so that nothing is sent or served in between.
        connection.update(|transport, id| {
            if let Some(mux) = transport.link_as::<MuxLink>() {
                mux.connect(id, self.secret, self.handle);
            }
            if let Some(peer) = transport.peer(id) {
                peer.link = link;
            }
            match &verdict {
                Ok(()) => transport.protocol().handle_writable(id),
                Err(cause) => transport.protocol().close(id, CloseReason::Refused(cause.clone())),
            }
        });
        verdict
    }
}

fn path_for(connection: &Connection) -> Result<&Path, &'static str> {
    connection.endpoint().config().multiplexer.as_deref().ok_or("it uses no multiplexer")
}

/// Attaches the connection's endpoint, unless it is attached, and makes a tunnel for it.
async fn begin(connection: &Connection) -> Result<(Token, Tunnel), String> {
    let path = path_for(connection)?;
    let secret = match connection.with_link(|link: &mut MuxLink, _| link.secret()) {
        Some(secret) => secret,
        None => {
            let (socket, response) = ask(path, Ask::Attach(())).await?;
            let secret =
                Token::from_slice(&response.token).ok_or("the multiplexer gave no secret")?;
            let sharing = async { Duct::accept(connection.adopt(socket)?).await };
            let duct = step("sharing memory", sharing).await?;
            connection.with_link(|link: &mut MuxLink, _| link.attach(duct, secret))
        }
    };
    let handle = connection.with_link(|link: &mut MuxLink, id| link.begin(id));
    Ok((secret, Tunnel { secret: secret.to_bytes().into(), handle, ..Tunnel::default() }))
}

/// A server's wait for the client that it has given a ticket to. Dropping it voids the ticket.
pub(super) struct Expectation {
    socket: UnixStream,
    secret: Token,
}

impl Expectation {
    /// Also returns what the client needs for [`open`].
    pub(super) async fn new(connection: &Connection) -> Result<(Self, Vec<u8>), String> {
        let (secret, tunnel) = begin(connection).await?;
        let (socket, Response { token, port, .. }) =
            ask(path_for(connection)?, Ask::Expect(tunnel)).await?;
        Ok((Self { socket, secret }, [&(port as u16).to_le_bytes(), &token[..]].concat()))
    }

    pub(super) async fn arrival(mut self) -> Result<Session, String> {
        response(&mut self.socket).await.map(|response| Session::new(self.secret, response))
    }
}

/// Has this host's multiplexer take an invitation to that of the server at `host`.
pub(super) async fn open(
    connection: &Connection,
    host: IpAddr,
    invitation: &[u8],
) -> Result<Session, String> {
    let (&port, ticket) = invitation.split_first_chunk().ok_or("the invitation is too short")?;
    let address = SocketAddr::new(host.to_canonical(), u16::from_le_bytes(port)).to_string();
    let (secret, tunnel) = begin(connection).await?;
    let request = Ask::Open(Tunnel { ticket: ticket.into(), address, ..tunnel });
    ask(path_for(connection)?, request).await.map(|(_, response)| Session::new(secret, response))
}
