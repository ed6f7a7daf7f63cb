//! Reads one socket's packets: short ones many at a time, and chunks straight into their messages.

use std::io::{self, ErrorKind};

use tokio::net::TcpStream;

use crate::buffer::receive_into;
use crate::link::{BULK_HEAD_BYTES, Placed, STREAM_PACKET_BYTES, Sink};
use crate::units::{ConnectionId, Lane};

const LENGTH_BYTES: usize = 4;
pub(super) const BULK_PACKET_BYTES: usize = 128 << 10;
/// One turn takes at most this much, which bounds how long bulk can keep small calls waiting.
const TURN_BYTES: usize = 2 * BULK_PACKET_BYTES;
/// What a chunk's system calls count as in that.
const CHUNK_COST_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(super) struct Reader {
    /// The start of a packet whose end has not arrived. Of a chunk, only its length and its head.
    partial: Vec<u8>,
    /// How much of that chunk's body has gone to its destination.
    placed: usize,
    /// Something has come since this was last cleared.
    pub(super) has_read: bool,
}

impl Reader {
    /// Delivers a turn's packets. Fails with `WouldBlock` if that has emptied the socket.
    pub(super) fn read(
        &mut self,
        stream: &TcpStream,
        (id, lane): (ConnectionId, Lane),
        buffer: &mut Vec<u8>,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        match lane {
            Lane::Short => self.read_short(stream, id, buffer, sink)?,
            Lane::Bulk => self.read_chunks(stream, id, sink)?,
        }
        sink.left_behind(lane);
        Ok(())
    }

    fn read_short(
        &mut self,
        stream: &TcpStream,
        id: ConnectionId,
        buffer: &mut Vec<u8>,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        while !self.partial.is_empty() {
            match framed_size(&self.partial, Lane::Short)? {
                Some(size) if size == self.partial.len() => {
                    sink.packet(id, Lane::Short, &self.partial[LENGTH_BYTES..]);
                    self.partial.clear();
                }
                size => self.fill_partial(stream, size.unwrap_or(LENGTH_BYTES))?,
            }
        }
        buffer.clear();
        receive(stream, buffer, TURN_BYTES)?;
        self.has_read = true;
        let mut bytes = &buffer[..];
        while let Some(size) = framed_size(bytes, Lane::Short)?.filter(|&size| size <= bytes.len())
        {
            sink.packet(id, Lane::Short, &bytes[LENGTH_BYTES..size]);
            bytes = &bytes[size..];
        }
        self.partial.extend_from_slice(bytes);
        if buffer.len() < TURN_BYTES { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
    }

    fn read_chunks(
        &mut self,
        stream: &TcpStream,
        id: ConnectionId,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        const FRONT_BYTES: usize = LENGTH_BYTES + BULK_HEAD_BYTES;
        let mut turn_bytes = 0;
        while turn_bytes < TURN_BYTES {
            let size = match framed_size(&self.partial, Lane::Bulk)? {
                Some(..FRONT_BYTES) => {
                    return Err(invalid("the peer sent a chunk with no whole header"));
                }
                Some(size) if self.partial.len() == FRONT_BYTES => size - FRONT_BYTES,
                _ => {
                    self.fill_partial(stream, FRONT_BYTES)?;
                    continue;
                }
            };
            if self.placed < size {
                let destination = sink.chunk_destination(id, size).ok_or(ErrorKind::Unsupported)?;
                let length = receive(stream, destination, size - self.placed)?;
                (self.placed, self.has_read) = (self.placed + length, true);
                turn_bytes += length;
            }
            if self.placed == size {
                sink.bulk_packet(id, &self.partial[LENGTH_BYTES..], &Placed(size));
                self.partial.clear();
                (self.placed, turn_bytes) = (0, turn_bytes + CHUNK_COST_BYTES);
            }
        }
        Ok(())
    }

    /// Reads some of what it takes to make `partial` this long.
    fn fill_partial(&mut self, stream: &TcpStream, length: usize) -> io::Result<()> {
        let missing = length - self.partial.len();
        receive(stream, &mut self.partial, missing)?;
        self.has_read = true;
        Ok(())
    }

    pub(super) fn shrink(&mut self) {
        self.partial.shrink_to_fit();
    }
}

fn receive(stream: &TcpStream, into: &mut Vec<u8>, most: usize) -> io::Result<usize> {
    match receive_into(stream, into, most)? {
        0 => Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the socket")),
        length => Ok(length),
    }
}

fn invalid(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.into())
}

/// The size of the first packet with its length, if enough is here to tell.
fn framed_size(bytes: &[u8], lane: Lane) -> io::Result<Option<usize>> {
    let Some(&length) = bytes.first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(length) as usize;
    let limit = [STREAM_PACKET_BYTES, BULK_PACKET_BYTES][lane.index()];
    if length > limit {
        return Err(invalid(format!(
            "the peer sent a packet of {length} bytes on the {lane} lane, which takes {limit}"
        )));
    }
    Ok(Some(LENGTH_BYTES + length))
}
