//! The least that an echo on tokio can do: one write and one read at each end, with no framing.

use std::io;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tonic::Status;

use crate::bench::load::Caller;

/// After a read that fills its buffer, tokio must try another before it waits.
const BUFFER_BYTES: usize = 64 << 10;

pub(super) async fn serve(mut socket: TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match socket.read(&mut buffer).await? {
            0 => return Ok(()),
            length => socket.write_all(&buffer[..length]).await?,
        }
    }
}

/// It makes one call at a time.
#[derive(Clone)]
pub(super) struct Client(Arc<Mutex<(TcpStream, BytesMut)>>);

impl Client {
    pub(super) fn new(socket: TcpStream) -> Self {
        Self(Arc::new(Mutex::new((socket, BytesMut::with_capacity(BUFFER_BYTES)))))
    }
}

impl Caller for Client {
    async fn echo(&mut self, payload: Bytes) -> Result<Bytes, Status> {
        let (socket, buffer) = &mut *self.0.lock().await;
        socket.write_all(&payload).await?;
        buffer.reserve(payload.len() + 1);
        while buffer.len() < payload.len() {
            if socket.read_buf(buffer).await? == 0 {
                return Err(Status::unavailable("the server has gone"));
            }
        }
        Ok(buffer.split().freeze())
    }
}
