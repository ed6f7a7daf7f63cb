//! Opens a session's two calls on a trunk, and takes those that other multiplexers open.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;

use super::hub::Hub;
use super::switch::{Refusal, SessionKey, Tenant};
use crate::endpoint::{Address, Call, Handler, Patience, Placement, Remote, Request, Routes};
use crate::link::Token;
use crate::protocol::{Item, Label, MethodId, MethodName, Read};
use crate::tls::ClientSecurity;
use crate::units::Lane;
use crate::{LinkChoice, LinkKind};

/// By lane.
const PATHS: [&str; 2] = ["/weir.Mux/Short", "/weir.Mux/Bulk"];

/// The head with which each of a session's calls starts.
pub(super) struct Pass {
    pub(super) ticket: Token,
    pub(super) tenant: Tenant,
}

impl Pass {
    fn encode(&self) -> Item {
        let bytes = [&self.ticket.to_bytes()[..], &self.tenant.0.to_le_bytes()].concat();
        Item { label: Label::HEAD, bytes: bytes.into() }
    }

    /// Later versions may add to the end.
    fn decode(head: Read) -> Option<Self> {
        let Read::Item(Item { label: Label::HEAD, bytes }) = head else { return None };
        let (ticket, rest) = bytes.split_at_checked(Token::BYTES)?;
        let tenant = Tenant(u64::from_le_bytes(*rest.first_chunk()?));
        Some(Self { ticket: Token::from_slice(ticket)?, tenant })
    }
}

/// How trunks to other multiplexers are made.
pub(super) struct Dialer {
    pub(super) link: LinkKind,
    pub(super) security: ClientSecurity,
}

impl Dialer {
    /// Connects to the multiplexer at `address`, unless there is a trunk to it, and shows the ticket.
    pub(super) async fn open(
        &self,
        hub: &Hub,
        address: SocketAddr,
        session: SessionKey,
        pass: Pass,
    ) -> Result<LinkChoice, String> {
        let (host, port, security) =
            (address.ip().to_string(), address.port(), self.security.clone());
        let address = Address { host, port, security, resolved: None };
        let remote = Remote::new(hub.endpoint.clone(), address, self.link);
        // It has just given out the ticket, so earlier failures say nothing.
        remote.connect(Patience::Insist).await.map_err(|error| error.to_string())?;
        for lane in Lane::BOTH {
            let method =
                MethodName { id: MethodId::nth(lane.index()), path: PATHS[lane.index()].into() };
            let call = remote
                .try_start(&method, None, &mut [Some(pass.encode())])
                .ok_or(Refusal::TrunkLost);
            call.and_then(|call| hub.join(session, lane, pass.tenant, call))
                .map_err(|refusal| refusal.to_string())?;
        }
        Ok(remote.choice())
    }
}

/// Serves the port on which other multiplexers connect. The endpoint keeps it, and the hub keeps
/// the endpoint.
#[derive(Clone)]
pub(super) struct Door {
    hub: Weak<Hub>,
    lane: Option<Lane>,
}

impl Door {
    pub(super) fn new(hub: &Arc<Hub>) -> Self {
        Self { hub: Arc::downgrade(hub), lane: None }
    }

    /// A call that is not let in is dropped, which resets it.
    async fn let_in(&self, call: Call) -> Option<()> {
        let first = std::future::poll_fn(|cx| call.read_now(cx)).await.ok()?;
        let (hub, lane, peer) = (self.hub.upgrade()?, self.lane?, call.route()?.peer.clone());
        let Pass { ticket, tenant } = Pass::decode(first)?;
        let session = hub.with(|tables| Some(tables.tickets.get(&ticket)?.session))?;
        if hub.join(session, lane, tenant, call).ok()? {
            hub.with(|tables| tables.tickets.remove(&ticket))?.arrival.send(peer).ok()?;
        }
        Some(())
    }
}

impl Routes for Door {
    fn resolve(&self, path: &str) -> Arc<dyn Handler> {
        let lane = Lane::BOTH.into_iter().find(|lane| PATHS[lane.index()] == path);
        Arc::new(Self { lane, ..self.clone() })
    }
}

impl Handler for Door {
    fn respond(self: Arc<Self>, request: Request) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            self.let_in(request.call).await;
        })
    }

    fn placement(&self) -> Placement {
        Placement::InPlace
    }
}

#[test]
fn the_paths_and_the_head_are_those_of_wire_version_1() {
    assert_eq!(PATHS, ["/weir.Mux/Short", "/weir.Mux/Bulk"]);
    let ticket = Token::from_slice(b"0123456789abcdef").unwrap();
    let head = Pass { ticket, tenant: Tenant(0x0102) }.encode();
    assert_eq!(head.bytes, b"0123456789abcdef\x02\x01\0\0\0\0\0\0"[..]);

    let longer = Item { bytes: [&head.bytes[..], b"later"].concat().into(), ..head };
    let pass = Pass::decode(Read::Item(longer)).unwrap();
    assert_eq!((pass.ticket, pass.tenant), (ticket, Tenant(0x0102)));
}
