//! Seals and opens the bodies of chunks outside the worker's lock. The thread that has sent or
//! received them does it as soon as it has released the lock, and then takes the lock again.

use std::collections::VecDeque;

use crate::buffer::Scratch;
use crate::link::sealing::{Forged, UnsealedChunk};
use crate::link::{ByConnection, Link};
use crate::protocol::Unopened;
use crate::units::{ConnectionId, Lane};

pub(super) struct Job {
    connection: ConnectionId,
    /// Tells the connection from a later one with its identifier.
    serial: u64,
    work: Work,
}

enum Work {
    Seal(Vec<UnsealedChunk>),
    Open(Unopened),
}

pub(super) enum Outcome {
    Sealed(VecDeque<Scratch>),
    Opened(Result<Unopened, Forged>),
}

/// A job that has been done.
pub(super) struct Done {
    connection: ConnectionId,
    serial: u64,
    outcome: Outcome,
}

impl Job {
    pub(super) fn run(self) -> Done {
        let outcome = match self.work {
            Work::Seal(chunks) => {
                Outcome::Sealed(chunks.into_iter().map(UnsealedChunk::seal).collect())
            }
            Work::Open(mut chunks) => Outcome::Opened(chunks.open().map(|()| chunks)),
        };
        Done { connection: self.connection, serial: self.serial, outcome }
    }
}

/// One connection's chunks between the protocol and the link. They go through a turn's worth at a
/// time, which keeps them in order.
#[derive(Default)]
struct Outgoing {
    serial: u64,
    unsealed: Vec<UnsealedChunk>,
    is_sealing: bool,
    sealed: VecDeque<Scratch>,
}

/// What a link's encrypted connections have in the cipher's hands.
#[derive(Default)]
pub(super) struct CipherJobs {
    by_connection: ByConnection<Box<Outgoing>>,
    connections: u64,
}

impl CipherJobs {
    pub(super) fn insert(&mut self, id: ConnectionId) {
        self.connections += 1;
        let outgoing = Outgoing { serial: self.connections, ..Outgoing::default() };
        self.by_connection.insert(id, Box::new(outgoing));
    }

    /// Forgets a connection that has closed. Its jobs then come to nothing.
    pub(super) fn remove(&mut self, id: ConnectionId) {
        self.by_connection.remove(id);
    }

    /// Whether the connection's next chunk must wait for earlier ones to reach the link.
    pub(super) fn is_busy(&mut self, id: ConnectionId) -> bool {
        self.by_connection.get_mut(id).is_some_and(|it| it.is_sealing || !it.sealed.is_empty())
    }

    pub(super) fn push(&mut self, id: ConnectionId, chunk: UnsealedChunk) {
        if let Some(outgoing) = self.by_connection.get_mut(id) {
            outgoing.unsealed.push(chunk);
        }
    }

    /// The job of sealing what has been pushed.
    pub(super) fn start_sealing(&mut self, connection: ConnectionId) -> Option<Job> {
        let outgoing =
            self.by_connection.get_mut(connection).filter(|it| !it.unsealed.is_empty())?;
        outgoing.is_sealing = true;
        let work = Work::Seal(std::mem::take(&mut outgoing.unsealed));
        Some(Job { connection, serial: outgoing.serial, work })
    }

    pub(super) fn start_opening(
        &mut self,
        connection: ConnectionId,
        chunks: Unopened,
    ) -> Option<Job> {
        let serial = self.by_connection.get_mut(connection)?.serial;
        Some(Job { connection, serial, work: Work::Open(chunks) })
    }

    /// Returns what a job has made, unless its connection has closed meanwhile.
    pub(super) fn finish(&mut self, done: Done) -> Option<(ConnectionId, Outcome)> {
        self.by_connection.get_mut(done.connection).filter(|it| it.serial == done.serial)?;
        Some((done.connection, done.outcome))
    }

    pub(super) fn on_sealed(&mut self, id: ConnectionId, packets: VecDeque<Scratch>) {
        if let Some(outgoing) = self.by_connection.get_mut(id) {
            (outgoing.is_sealing, outgoing.sealed) = (false, packets);
        }
    }

    /// Gives the link as many of the connection's sealed chunks as it takes.
    pub(super) fn send_sealed(&mut self, id: ConnectionId, link: &mut dyn Link) {
        let Some(Outgoing { sealed, .. }) = self.by_connection.get_mut(id).map(Box::as_mut) else {
            return;
        };
        let waiting = sealed.len();
        while let Some(packet) = sealed.front().filter(|_| link.can_send(id, Lane::Bulk)) {
            link.send(id, Lane::Bulk, packet, &[]);
            sealed.pop_front();
        }
        if sealed.len() < waiting {
            link.flush(id);
        }
    }
}
