//! The `tcp` link: a socket for each lane, and a length before each packet.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::readiness::ReadyList;
use super::{ByConnection, Geometry, Link, Sink};
use crate::congestion::{Path, Rate, Signals};
use crate::units::{ConnectionId, Lane, SHORT_SLOT_BYTES};

const LENGTH_BYTES: usize = 4;
const BULK_SLOT_BYTES: usize = 128 << 10;
/// One read takes at most this much, which bounds how long bulk can keep small calls waiting.
const READ_BYTES: usize = 2 * BULK_SLOT_BYTES;
/// Short packets are gathered into one write, up to this size.
const GATHER_BYTES: usize = 64 << 10;
/// Each socket that is polled without tokio costs a system call a turn.
const MAX_HOT_SOCKETS: usize = 2;

type SocketId = (ConnectionId, bool);

fn lane_of((_, is_bulk): SocketId) -> Lane {
    if is_bulk { Lane::Bulk } else { Lane::Short }
}

struct Socket {
    stream: TcpStream,
    waker: Waker,
    /// The start of a packet whose end has not arrived.
    partial: Vec<u8>,
    /// Bytes that the kernel has not taken.
    unsent: Vec<u8>,
    /// The kernel's buffer is full, and tokio will say when it has room.
    blocked: bool,
    /// Used since the last maintenance.
    used: bool,
    /// It is on the list of those that may hold memory.
    listed: bool,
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
    buffer: Box<[u8]>,
    failures: Vec<(ConnectionId, io::Error)>,
    released: Vec<ConnectionId>,
}

impl TcpLink {
    pub(crate) fn new() -> Self {
        Self {
            sockets: ByConnection::default(),
            ready: ReadyList::new(),
            visiting: Vec::new(),
            hot: Vec::new(),
            in_use: Vec::new(),
            awake: false,
            buffer: vec![0; READ_BYTES].into(),
            failures: Vec::new(),
            released: Vec::new(),
        }
    }

    pub(crate) fn attach(&mut self, id: ConnectionId, short: TcpStream, bulk: TcpStream) {
        let sockets = [(short, false), (bulk, true)].map(|(stream, is_bulk)| {
            self.ready.push((id, is_bulk));
            let waker = self.ready.waker((id, is_bulk));
            let (partial, unsent) = (Vec::new(), Vec::new());
            Socket { stream, waker, partial, unsent, blocked: false, used: false, listed: false }
        });
        self.sockets.insert(id, Box::new(sockets));
    }

    /// A socket that fails a write is readable too, so a sleeping driver hears of it.
    fn fail(&mut self, id: ConnectionId, error: io::Error) {
        self.failures.push((id, error));
    }

    fn heat(&mut self, id: ConnectionId) {
        if !self.hot.contains(&id) {
            if self.hot.len() == MAX_HOT_SOCKETS {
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
        if socket.blocked {
            socket.write_unsent()?;
            if !socket.blocked {
                sink.writable(id);
            }
        }
        let mut buffer = ReadBuf::new(&mut self.buffer);
        let mut cx = Context::from_waker(&socket.waker);
        if Pin::new(&mut socket.stream).poll_read(&mut cx, &mut buffer)?.is_pending() {
            return Ok(false);
        }
        // After a short read tokio knows that the socket is empty, so this makes no system call.
        let more = socket.stream.poll_read_ready(&mut cx)?.is_ready();
        socket.note_use(which, &mut self.in_use);
        socket.deliver(buffer.filled(), id, lane, sink)?;
        if buffer.remaining() == 0 {
            sink.left_behind(lane);
        }
        Ok(more)
    }

    /// Reads without asking tokio, whose news would come an `epoll_wait` later.
    fn serve_hot(&mut self, id: ConnectionId, sink: &mut dyn Sink) -> io::Result<bool> {
        let Some(sockets) = self.sockets.get_mut(id) else { return Ok(false) };
        let socket = &mut sockets[Lane::Short.index()];
        match rustix::net::recv(&socket.stream, &mut self.buffer[..], RecvFlags::DONTWAIT) {
            Ok((length, _)) => {
                socket.note_use((id, false), &mut self.in_use);
                socket.deliver(&self.buffer[..length], id, Lane::Short, sink).map(|()| true)
            }
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

impl Socket {
    fn note_use(&mut self, which: SocketId, in_use: &mut Vec<SocketId>) {
        self.used = true;
        if !std::mem::replace(&mut self.listed, true) {
            in_use.push(which);
        }
    }

    /// Hands over the whole packets in what has just been read, and keeps the rest.
    fn deliver(
        &mut self,
        mut bytes: &[u8],
        id: ConnectionId,
        lane: Lane,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        if bytes.is_empty() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the socket"));
        }
        while !self.partial.is_empty() && !bytes.is_empty() {
            let needed = framed_size(&self.partial, lane)?.unwrap_or(LENGTH_BYTES);
            let (taken, rest) = bytes.split_at(bytes.len().min(needed - self.partial.len()));
            self.partial.extend_from_slice(taken);
            bytes = rest;
            if framed_size(&self.partial, lane)? == Some(self.partial.len()) {
                sink.packet(id, lane, &self.partial[LENGTH_BYTES..]);
                self.partial.clear();
            }
        }
        while let Some(size) = framed_size(bytes, lane)?.filter(|&size| size <= bytes.len()) {
            sink.packet(id, lane, &bytes[LENGTH_BYTES..size]);
            bytes = &bytes[size..];
        }
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    fn write_unsent(&mut self) -> io::Result<()> {
        let mut cx = Context::from_waker(&self.waker);
        let mut written = 0;
        while written < self.unsent.len() {
            match Pin::new(&mut self.stream).poll_write(&mut cx, &self.unsent[written..])? {
                Poll::Ready(length) => written += length,
                Poll::Pending => break,
            }
        }
        self.unsent.drain(..written);
        self.blocked = !self.unsent.is_empty();
        Ok(())
    }

    /// Writes straight from the caller's buffers, and keeps what the kernel does not take.
    fn write_now(&mut self, parts: &[&[u8]; 3]) -> io::Result<()> {
        let mut written = send_parts(&self.stream, &parts.map(IoSlice::new))?;
        for part in parts {
            self.unsent.extend_from_slice(&part[written.min(part.len())..]);
            written = written.saturating_sub(part.len());
        }
        self.write_unsent()
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.blocked || self.unsent.is_empty() {
            return Ok(());
        }
        // Not through tokio, which would refuse a task that has used up its budget.
        let written = send_parts(&self.stream, &[IoSlice::new(&self.unsent)])?;
        self.unsent.drain(..written);
        self.write_unsent()
    }
}

fn send_parts(stream: &TcpStream, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let sent = match parts {
        [whole] => rustix::net::send(stream, whole, flags),
        _ => rustix::net::sendmsg(stream, parts, &mut SendAncillaryBuffer::default(), flags),
    };
    match sent {
        Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => Ok(0),
        sent => Ok(sent?),
    }
}

/// The size of the first packet with its length, if enough is here to tell.
fn framed_size(bytes: &[u8], lane: Lane) -> io::Result<Option<usize>> {
    let Some(&length) = bytes.first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(length) as usize;
    let limit = [SHORT_SLOT_BYTES, BULK_SLOT_BYTES][lane.index()];
    if length > limit {
        let cause = format!(
            "the peer sent a packet of {length} bytes on the {lane} lane, which takes {limit}"
        );
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    Ok(Some(LENGTH_BYTES + length))
}

impl Link for TcpLink {
    fn geometry(&self) -> Geometry {
        Geometry {
            path: Path::new(Rate::from_gbps(100.0), Duration::from_micros(50), 8192),
            signals: Signals::LIVE,
            bulk_slot_bytes: BULK_SLOT_BYTES as u32,
            connection_slots: [128, 16],
            batch_frames: 32,
        }
    }

    /// The kernel has buffers for each socket.
    fn provision(&mut self, _: Lane, _: u32) -> u32 {
        u32::MAX
    }

    fn can_send(&mut self, id: ConnectionId, lane: Lane) -> bool {
        self.sockets.get_mut(id).is_some_and(|sockets| !sockets[lane.index()].blocked)
    }

    fn send(&mut self, id: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        let Some(sockets) = self.sockets.get_mut(id) else { return };
        let length = ((head.len() + body.len()) as u32).to_le_bytes();
        let parts = [&length, head, body];
        let [short, bulk] = &mut **sockets;
        let outcome = match lane {
            Lane::Short => {
                parts.iter().for_each(|part| short.unsent.extend_from_slice(part));
                if short.unsent.len() >= GATHER_BYTES { short.flush() } else { Ok(()) }
            }
            Lane::Bulk => short.flush().and_then(|()| bulk.write_now(&parts)),
        };
        let socket = &mut sockets[lane.index()];
        socket.note_use((id, lane == Lane::Bulk), &mut self.in_use);
        if let Err(error) = outcome {
            socket.blocked = true;
            self.fail(id, error);
        }
    }

    fn flush(&mut self, id: ConnectionId) {
        let Some(sockets) = self.sockets.get_mut(id) else { return };
        match sockets[Lane::Short.index()].flush() {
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
                match self.serve_hot(id, sink) {
                    Ok(read) => progress |= read,
                    Err(error) => self.fail(id, error),
                }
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
                io::ErrorKind::InvalidData => sink.malformed(id, error.to_string()),
                _ => sink.failed(id, error.to_string()),
            }
        }
        self.released.drain(..).for_each(|id| sink.released(id));
        progress
    }

    fn receive_unprompted(&mut self, sink: &mut dyn Sink) {
        for id in self.sockets.ids() {
            if let Err(error) = self.serve_hot(id, sink) {
                self.fail(id, error);
            }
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
            socket.listed = std::mem::take(&mut socket.used) || socket.blocked;
            if !socket.listed {
                socket.partial.shrink_to_fit();
                socket.unsent.shrink_to_fit();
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

#[tokio::test]
async fn the_envelope_is_that_of_wire_version_1() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let connect = || TcpStream::connect(listener.local_addr().unwrap());
    let (mut link, id) = (TcpLink::new(), ConnectionId::new(0));
    link.attach(id, connect().await.unwrap(), connect().await.unwrap());
    for lane in Lane::BOTH {
        link.send(id, lane, b"head", b"!");
        link.flush(id);
        let (mut peer, mut bytes) = (listener.accept().await.unwrap().0, [0; 9]);
        tokio::io::AsyncReadExt::read_exact(&mut peer, &mut bytes).await.unwrap();
        assert_eq!(&bytes, b"\x05\0\0\0head!");
    }
}
