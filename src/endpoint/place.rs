//! The identifiers by which tasks find things again in an endpoint's state.

use std::ops::{Index, IndexMut};

use super::port::Port;
use crate::protocol::CallKey;
use crate::units::ConnectionId;

/// One of an endpoint's links, with the protocol that runs on it. Ports are never removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PortId(pub(crate) usize);

impl PortId {
    pub(super) fn all(ports: &[Port]) -> impl Iterator<Item = Self> + use<> {
        (0..ports.len()).map(Self)
    }
}

impl Index<PortId> for Vec<Port> {
    type Output = Port;

    #[inline]
    fn index(&self, PortId(index): PortId) -> &Port {
        &self[index]
    }
}

impl IndexMut<PortId> for Vec<Port> {
    #[inline]
    fn index_mut(&mut self, PortId(index): PortId) -> &mut Port {
        &mut self[index]
    }
}

slotmap::new_key_type! {
    /// A server that the endpoint calls.
    pub(super) struct RemoteId;
}

/// Where a call is in its endpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) port: PortId,
    pub(crate) key: CallKey,
}

/// Where a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ConnectionPlace {
    pub(super) port: PortId,
    pub(super) id: ConnectionId,
}
