//! The `tcp` link: a socket for each lane, and a length before each packet.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::TcpStream;

use self::reader::{BULK_PACKET_BYTES, Reader};
use self::writer::Writer;
use super::readiness::ReadyList;
use super::{ByConnection, Geometry, Link, Sink};
use crate::congestion::{Path, Rate, Signals};
use crate::units::{ConnectionId, Lane};

/// Each socket that is polled without tokio costs a system call a turn.
const MAX_HOT_CONNECTIONS: usize = 2;
/// What the kernel queues on the short lane beyond what it has sent. The rest waits in the
/// protocol, where small calls can pass it.
const SHORT_UNSENT_BYTES: u32 = 128 << 10;

type SocketId = (ConnectionId, bool);

fn lane_of((_, is_bulk): SocketId) -> Lane {
    if is_bulk { Lane::Bulk } else { Lane::Short }
}

struct Socket {
    stream: TcpStream,
    waker: Waker,
    reader: Reader,
    writer: Writer,
    /// Used since the last maintenance.
    used: bool,
    /// It is on the list of those that may hold memory.
    listed: bool,
}

impl Socket {
    fn note_use(&mut self, which: SocketId, in_use: &mut Vec<SocketId>) {
        self.used = true;
        if !std::mem::replace(&mut self.listed, true) {
            in_use.push(which);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush(&mut self.stream, &self.waker)
    }
}

pub(crate) struct TcpLink {
    sockets: ByConnection<Box<[Socket; 2]>>,
    ready: ReadyList<SocketId>,
    visiting: Vec<SocketId>,
    /// Connections whose short lane is read on every turn, because an answer is expected.
    hot: Vec<ConnectionId>,
    /// The sockets whose buffers maintenance is to free once they are idle.
    in_use: Vec<SocketId>,
    awake: bool,
    buffer: Vec<u8>,
    failures: Vec<(ConnectionId, io::Error)>,
    released: Vec<ConnectionId>,
}

impl TcpLink {
    pub(crate) fn new() -> Self {
        let (sockets, visiting, hot, in_use, awake, buffer, failures, released) =
            Default::default();
        Self {
            sockets,
            ready: ReadyList::new(),
            visiting,
            hot,
            in_use,
            awake,
            buffer,
            failures,
            released,
        }
    }

    pub(crate) fn attach(&mut self, id: ConnectionId, short: TcpStream, bulk: TcpStream) {
        // A kernel that refuses this only queues more.
        let _ = socket2::SockRef::from(&short).set_tcp_notsent_lowat(SHORT_UNSENT_BYTES);
        let sockets = [(short, false), (bulk, true)].map(|(stream, is_bulk)| {
            self.ready.push((id, is_bulk));
            let (reader, writer, used, listed) = Default::default();
            Socket { stream, waker: self.ready.waker((id, is_bulk)), reader, writer, used, listed }
        });
        self.sockets.insert(id, Box::new(sockets));
    }

    /// A socket that fails a write is readable too, so a sleeping driver hears of it.
    fn fail(&mut self, id: ConnectionId, error: io::Error) {
        self.failures.push((id, error));
    }

    fn heat(&mut self, id: ConnectionId) {
        if !self.hot.contains(&id) {
            if self.hot.len() == MAX_HOT_CONNECTIONS {
                self.hot.remove(0);
            }
            self.hot.push(id);
        }
    }

    /// Serves a socket that tokio has reported on. Returns whether it may have more to read.
    fn serve_ready(&mut self, which: SocketId, sink: &mut dyn Sink) -> io::Result<bool> {
        let (id, lane) = (which.0, lane_of(which));
        let Some(sockets) = self.sockets.get_mut(id) else { return Ok(false) };
        let socket = &mut sockets[lane.index()];
        socket.note_use(which, &mut self.in_use);
        let Socket { stream, waker, reader, writer, .. } = socket;
        if writer.is_blocked() {
            writer.write_unsent(stream, waker)?;
            if !writer.is_blocked() {
                sink.writable(id);
            }
        }
        let mut cx = Context::from_waker(waker);
        if stream.poll_read_ready(&mut cx)?.is_pending() {
            return Ok(false);
        }
        let read = || reader.read(stream, (id, lane), &mut self.buffer, sink);
        unless_empty(stream.try_io(Interest::READABLE, read))?;
        reader.has_read = false;
        Ok(stream.poll_read_ready(&mut cx)?.is_ready())
    }

    /// Reads the short lane without asking tokio, whose news would come an `epoll_wait` later. Returns
    /// whether anything had come.
    fn serve_hot(&mut self, id: ConnectionId, sink: &mut dyn Sink) -> bool {
        let (which, lane) = ((id, false), Lane::Short);
        let Some(sockets) = self.sockets.get_mut(id) else { return false };
        let socket = &mut sockets[lane.index()];
        let outcome = socket.reader.read(&socket.stream, (id, lane), &mut self.buffer, sink);
        let has_read = std::mem::take(&mut socket.reader.has_read);
        if has_read {
            socket.note_use(which, &mut self.in_use);
        }
        unless_empty(outcome).unwrap_or_else(|error| self.fail(id, error));
        has_read
    }
}

fn unless_empty(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
}

impl Link for TcpLink {
    fn geometry(&self) -> Geometry {
        Geometry {
            path: Path::new(Rate::from_gbps(100.0), Duration::from_micros(50), 8192),
            signals: Signals::LIVE,
            bulk_slot_bytes: BULK_PACKET_BYTES as u32,
            connection_slots: [128, 16],
            batch_frames: 32,
            is_byte_stream: true,
            is_relayed: false,
        }
    }

    /// The kernel has buffers for each socket.
    fn provision(&mut self, _: Lane, _: u32) -> u32 {
        u32::MAX
    }

    fn can_send(&mut self, id: ConnectionId, lane: Lane) -> bool {
        self.sockets.get_mut(id).is_some_and(|it| !it[lane.index()].writer.is_blocked())
    }

    fn send(&mut self, id: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        let Some(sockets) = self.sockets.get_mut(id) else { return };
        // Small calls do not wait for the time that a chunk takes to write.
        let ahead = if lane == Lane::Bulk { sockets[Lane::Short.index()].flush() } else { Ok(()) };
        let socket = &mut sockets[lane.index()];
        socket.note_use((id, lane == Lane::Bulk), &mut self.in_use);
        let Socket { stream, waker, writer, .. } = socket;
        ahead
            .and_then(|()| writer.send(stream, waker, head, body))
            .unwrap_or_else(|it| self.fail(id, it));
    }

    fn flush(&mut self, id: ConnectionId) {
        let Some(sockets) = self.sockets.get_mut(id) else { return };
        match sockets.iter_mut().try_for_each(Socket::flush) {
            Ok(()) => self.heat(id),
            Err(error) => self.fail(id, error),
        }
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        let mut progress = !self.failures.is_empty() || !self.released.is_empty();
        let mut visiting = std::mem::take(&mut self.visiting);
        self.ready.take(&mut visiting);
        // While bulk keeps the runtime busy, its news of the short lane would come late.
        let polls_hot = self.awake || visiting.iter().any(|&(_, is_bulk)| is_bulk);
        for index in 0..if polls_hot { self.hot.len() } else { 0 } {
            let id = self.hot[index];
            if !visiting.contains(&(id, false)) {
                progress |= self.serve_hot(id, sink);
            }
        }
        for which in visiting.drain(..) {
            progress = true;
            match self.serve_ready(which, sink) {
                Ok(true) => self.ready.push(which),
                Ok(false) => {}
                Err(error) => self.fail(which.0, error),
            }
        }
        self.visiting = visiting;
        for (id, error) in self.failures.drain(..) {
            match error.kind() {
                ErrorKind::InvalidData => sink.malformed(id, error.to_string()),
                _ => sink.failed(id, error.to_string()),
            }
        }
        self.released.drain(..).for_each(|id| sink.released(id));
        progress
    }

    fn receive_unprompted(&mut self, sink: &mut dyn Sink) {
        for id in self.sockets.ids() {
            self.serve_hot(id, sink);
        }
        self.receive(sink);
    }

    fn poll_sleep(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.awake = false;
        if self.failures.is_empty() && self.released.is_empty() {
            self.ready.poll_any(cx)
        } else {
            Poll::Ready(())
        }
    }

    fn stay_awake(&mut self) {
        self.awake = true;
    }

    fn maintain(&mut self, _: &mut dyn Sink) {
        self.in_use.retain(|&which| {
            let Some(sockets) = self.sockets.get_mut(which.0) else { return false };
            let socket = &mut sockets[lane_of(which).index()];
            socket.listed = std::mem::take(&mut socket.used) || socket.writer.is_blocked();
            if !socket.listed {
                socket.reader.shrink();
                socket.writer.shrink();
            }
            socket.listed
        });
    }

    fn close(&mut self, id: ConnectionId) {
        self.sockets.remove(id);
        self.hot.retain(|&hot| hot != id);
        self.failures.retain(|&(failed, _)| failed != id);
        self.released.push(id);
    }
}
