//! What a link does to let a peer read an attachment or a message where it lies.

use std::any::Any;
use std::ops::Range;

use bytes::Bytes;

use crate::units::ConnectionId;

/// What a peer needs in order to read lent bytes. Only the two links interpret it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Loan {
    pub(crate) key: u32,
    pub(crate) address: u64,
}

/// A link's answer when it is asked to lend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lent {
    Now(Loan),
    /// The peer must not be told of it before [`Sink::lent`](super::Sink::lent).
    Soon(Loan),
    /// Not until one of this connection's loans has ended, which [`Sink::writable`] tells.
    ///
    /// [`Sink::writable`]: super::Sink::writable
    Busy,
    Refused,
}

/// Memory that reads fill. The link has a hold of its own on it for each unfinished read, so it can
/// be dropped at any time.
pub(crate) trait Landing: Any + Send {
    /// The bytes, unless a read could still change them.
    fn finish(self: Box<Self>) -> Option<Bytes>;
}

/// The part of a link that lends and borrows. A failure is reported as a send's is, and closing a
/// connection ends its loans and reads.
pub(crate) trait Lending {
    /// The most that one read should take, or zero if this connection has no loans.
    fn read_bytes(&mut self, connection: ConnectionId) -> u32;

    /// Opens `bytes` to the peer. The link keeps them alive and unchanged until the peer can no
    /// longer read them, whatever becomes of the caller's.
    fn lend(&mut self, connection: ConnectionId, bytes: &[u8]) -> Lent;

    fn reclaim(&mut self, connection: ConnectionId, loan: Loan);

    /// Memory for an attachment of `size` bytes. A caller that `can_wait` will ask again, so nothing
    /// costly is done to make room for it.
    fn prepare(
        &mut self,
        connection: ConnectionId,
        size: usize,
        can_wait: bool,
    ) -> Option<Box<dyn Landing>>;

    /// Whether large messages are worth encoding into memory that it can lend. On `shm` that saves a
    /// copy, but makes the encoding itself slower, and small calls wait for all of that.
    fn lends_messages(&self) -> bool {
        false
    }

    /// Memory for a message of `size` bytes, if there is some to be had cheaply.
    fn prepare_for_message(&mut self, size: usize) -> Option<Box<dyn Landing>> {
        let _ = size;
        None
    }

    /// Copies `range` of a loan to the same range of a landing that this link has prepared.
    /// [`Sink::fetched`](super::Sink::fetched) follows each read, in order.
    fn read(
        &mut self,
        connection: ConnectionId,
        loan: Loan,
        range: Range<usize>,
        landing: &dyn Landing,
    );

    /// Starts whatever the calls above have batched.
    fn start(&mut self, connection: ConnectionId) {
        let _ = connection;
    }
}
