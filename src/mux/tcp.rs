//! Trunks over TCP, for hosts without RDMA: a socket for each lane.
//!
//! Each packet follows its length and its tag. An `rdma` trunk keeps one socket here as well, whose
//! end tells at once that the peer has gone.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::poller::{Poller, Source};
use crate::link::trunk::{Arrived, Events, PACKET_BYTES, Packet, Sent, TrunkId, Writer};
use crate::units::Lane;

const HEADER_BYTES: usize = 8;
/// A backlog beyond this, here or in the kernel, stays in the switch, where it is shared fairly.
const UNSENT_BYTES: usize = 32 << 10;

struct Socket {
    stream: OwnedFd,
    input: Vec<u8>,
    output: Vec<u8>,
    is_full: bool,
}

pub(super) struct Sockets {
    poller: Arc<Poller>,
    /// By trunk and lane.
    trunks: Vec<Vec<Socket>>,
    /// How many trunks have a socket for both lanes.
    carrying: usize,
}

impl Sockets {
    pub(super) fn new(poller: Arc<Poller>) -> Self {
        Self { poller, trunks: Vec::new(), carrying: 0 }
    }

    /// Whether any packets come this way.
    #[inline]
    pub(super) fn are_in_use(&self) -> bool {
        self.carrying > 0
    }

    /// The streams must not block.
    pub(super) fn insert(&mut self, trunk: TrunkId, streams: Vec<OwnedFd>) -> io::Result<()> {
        let mut sockets = Vec::new();
        for (stream, lane) in streams.into_iter().zip(Lane::BOTH) {
            let unsent_bytes = (UNSENT_BYTES << (2 * lane.index())) as u32;
            let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(unsent_bytes);
            self.poller.add(&stream, Source::Socket(trunk, lane))?;
            sockets.push(Socket { stream, input: Vec::new(), output: Vec::new(), is_full: false });
        }
        self.carrying += sockets.len() / 2;
        self.trunks.resize_with(self.trunks.len().max(trunk.index() + 1), Vec::new);
        self.trunks[trunk.index()] = sockets;
        Ok(())
    }

    pub(super) fn remove(&mut self, trunk: TrunkId) {
        let sockets = std::mem::take(&mut self.trunks[trunk.index()]);
        sockets.iter().for_each(|socket| self.poller.remove(&socket.stream));
        self.carrying -= sockets.len() / 2;
    }

    /// Reads and writes what a socket that is ready allows.
    pub(super) fn attend(&mut self, trunk: TrunkId, lane: Lane, events: &mut impl Events) {
        let Some(socket) = self.trunks[trunk.index()].get_mut(lane.index()) else { return };
        if let Err(cause) =
            socket.read(trunk, lane, events).and_then(|()| self.writer(trunk, lane).finish())
        {
            events.failed(trunk, cause);
        }
    }

    pub(super) fn writer(&mut self, trunk: TrunkId, lane: Lane) -> SocketWriter<'_> {
        let socket = &mut self.trunks[trunk.index()][lane.index()];
        SocketWriter { socket, poller: &self.poller, source: Source::Socket(trunk, lane) }
    }

    /// Frees the buffers that hold nothing.
    pub(super) fn rest(&mut self) {
        let buffers =
            self.trunks.iter_mut().flatten().flat_map(|it| [&mut it.input, &mut it.output]);
        buffers.filter(|buffer| buffer.is_empty()).for_each(Vec::shrink_to_fit);
    }
}

impl Socket {
    fn read(&mut self, trunk: TrunkId, lane: Lane, events: &mut impl Events) -> Result<(), String> {
        self.input.reserve(2 * PACKET_BYTES[1]);
        match rustix::io::read(&self.stream, spare_capacity(&mut self.input)) {
            Ok(0) => return Err("the peer has closed it".into()),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => {}
            Err(errno) => return Err(errno.to_string()),
        }
        let mut rest = &self.input[..];
        while let Some((&header, body)) = rest.split_first_chunk::<HEADER_BYTES>() {
            let header = u64::from_le_bytes(header);
            let (length, tag) = (header as u32 as usize, (header >> 32) as u32);
            if length > PACKET_BYTES[lane.index()] {
                return Err(format!("the peer has sent a packet of {length} bytes"));
            }
            let Some((packet, after)) = body.split_at_checked(length) else { break };
            match lane {
                Lane::Short => events.packet(trunk, tag, packet),
                Lane::Bulk => events.fetched(trunk, Arrived::Bytes(packet)),
            }
            rest = after;
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(())
    }
}

pub(super) struct SocketWriter<'a> {
    socket: &'a mut Socket,
    poller: &'a Poller,
    source: Source,
}

impl Writer for SocketWriter<'_> {
    #[inline]
    fn has_room(&self, _: usize, _: bool) -> bool {
        self.socket.output.len() < UNSENT_BYTES
    }

    #[inline]
    fn send(&mut self, Packet { tag, payload, .. }: Packet<'_>) -> Sent {
        let output = &mut self.socket.output;
        output.extend_from_slice(&(u64::from(tag) << 32 | payload.len() as u64).to_le_bytes());
        payload.append_to(output);
        Sent::Copied
    }

    fn finish(self) -> Result<(), String> {
        let Socket { stream, output, is_full, .. } = self.socket;
        if output.is_empty() {
            return Ok(());
        }
        match rustix::net::send(&*stream, output, SendFlags::NOSIGNAL) {
            Ok(written) => drop(output.drain(..written)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.to_string()),
        }
        if std::mem::replace(is_full, !output.is_empty()) != *is_full {
            self.poller
                .watch_room(stream, self.source, *is_full)
                .map_err(|error| error.to_string())?;
        }
        Ok(())
    }
}
