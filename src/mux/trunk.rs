//! Opens a session's two calls on a trunk, and takes those that other multiplexers open.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::Waker;

use super::hub::Hub;
use super::switch::{Refusal, SessionKey, Tenant};
use crate::connect::tls::ClientSecurity;
use crate::connect::{Address, Patience, Peer, Routes};
use crate::link::Token;
use crate::protocol::{Item, Label, MethodId, MethodName, Read};
use crate::units::Lane;
use crate::worker::{Handler, HandlerFuture, NewCall, Request};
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
    fn decode(head: &[u8]) -> Option<Self> {
        let (ticket, rest) = head.split_at_checked(Token::BYTES)?;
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
        let trunk = hub.endpoint.subchannel(&address, self.link);
        // It has just given out the ticket, so earlier failures say nothing.
        trunk.connect(Patience::Insist).await.map_err(|error| error.to_string())?;
        let head = pass.encode();
        for lane in Lane::BOTH {
            let method =
                &MethodName { id: MethodId::nth(lane.index()), path: PATHS[lane.index()].into() };
            // The switch takes the call over, so nothing here waits for it.
            let (items, waker) = (&[head.as_ref()], Some(Waker::noop()));
            let timeouts = Default::default();
            let new = NewCall { method, timeouts, items, waker, has_remote_peer: true };
            let call = trunk.start_call(new).ok_or(Refusal::TrunkLost);
            call.and_then(|call| hub.join(session, lane, pass.tenant, (call, None)))
                .map_err(|refusal| refusal.to_string())?;
        }
        Ok(trunk.choice())
    }
}

/// Serves the port on which other multiplexers connect. The endpoint keeps it, and the hub keeps
/// the endpoint.
pub(super) struct Door(Weak<Hub>);

impl Door {
    pub(super) fn new(hub: &Arc<Hub>) -> Self {
        Self(Arc::downgrade(hub))
    }
}

impl Routes for Door {
    fn resolve(&self, path: &str, peer: &Peer) -> Arc<dyn Handler> {
        let lane = Lane::BOTH.into_iter().find(|lane| PATHS[lane.index()] == path);
        Arc::new(Entry { hub: self.0.clone(), lane, peer: peer.clone() })
    }
}

/// Takes one multiplexer's calls for one lane.
struct Entry {
    hub: Weak<Hub>,
    lane: Option<Lane>,
    peer: Peer,
}

impl Entry {
    /// A call that is not let in is dropped, which resets it.
    fn let_in(&self, Request { call, opening, .. }: Request) -> Option<()> {
        let (hub, lane) = (self.hub.upgrade()?, self.lane?);
        let Pass { ticket, tenant } = Pass::decode(&opening.head?)?;
        let session = hub.with(|tables| Some(tables.tickets.get(&ticket)?.session))?;
        let early = if let Read::Item(item) = opening.first { Some(item) } else { None };
        if hub.join(session, lane, tenant, (call, early)).ok()? {
            let ticket = hub.with(|tables| tables.tickets.remove(&ticket))?;
            ticket.arrival.send(self.peer.clone()).ok()?;
        }
        Some(())
    }
}

impl Handler for Entry {
    fn respond(self: Arc<Self>, request: Request, future: &mut HandlerFuture) {
        future.set(async move { _ = self.let_in(request) });
    }
}

#[test]
fn the_paths_and_the_head_are_those_of_the_wire_format() {
    assert_eq!(PATHS, ["/weir.Mux/Short", "/weir.Mux/Bulk"]);
    let ticket = Token::from_slice(b"0123456789abcdef").unwrap();
    let head = Pass { ticket, tenant: Tenant(0x0102) }.encode();
    assert_eq!(head.bytes, b"0123456789abcdef\x02\x01\0\0\0\0\0\0"[..]);

    let pass = Pass::decode(&[&head.bytes[..], b"later"].concat()).unwrap();
    assert_eq!((pass.ticket, pass.tenant), (ticket, Tenant(0x0102)));
}
