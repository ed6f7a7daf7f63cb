//! A local process's sockets, which are never read or closed on a thread that others depend on.
//!
//! Any byte on a Unix socket can carry descriptors. Whoever reads the byte, or closes the socket with
//! it unread, may close those for the last time. That takes as long as their sender likes, for example
//! if one is a TCP socket with `SO_LINGER`.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, Shutdown};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::connect::handshake::{self, HandshakeError};
use crate::connect::sessions::control::{Request, Response};
use crate::error::explain;
use crate::link::shm::{receive_with_file, send_file};

pub(super) struct ProcessSocket {
    stream: Arc<Stream>,
    /// All of the process's sockets share it, so that the process can block only one thread of the pool.
    reading: Arc<Mutex<()>>,
}

impl ProcessSocket {
    pub(super) fn new(socket: UnixStream, user: u32, reading: Arc<Mutex<()>>) -> Self {
        Self { stream: Arc::new(Stream { socket: Some(socket), user }), reading }
    }

    /// A hold on the socket, for a thread that only writes to it.
    pub(super) fn share(&self) -> Arc<dyn AsFd + Send + Sync> {
        self.stream.clone()
    }

    /// Waits until the process has written something or hung up, and reads nothing.
    pub(super) async fn readable(&self) {
        let look = || {
            let mut socket = [PollFd::new(&*self.stream, PollFlags::IN)];
            match rustix::io::retry_on_intr(|| poll(&mut socket, Some(&Timespec::default())))? {
                0 => Err(io::ErrorKind::WouldBlock.into()),
                _ => Ok(()),
            }
        };
        // The next read meets any error again.
        let _ = self.stream.get().async_io(Interest::READABLE, look).await;
    }

    /// The next bytes, or none at the end. A memfd that came with the last byte is kept.
    pub(super) async fn receive(&self) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
        self.readable().await;
        let (stream, reading) = (self.stream.clone(), self.reading.clone().lock_owned().await);
        let read = move || {
            let (_reading, mut bytes) = (reading, [0; 256]);
            let (length, file) = receive_with_file(&*stream, &mut bytes)?;
            // Only memory has seals.
            Ok((bytes[..length].into(), file.filter(|it| rustix::fs::fcntl_get_seals(it).is_ok())))
        };
        tokio::task::spawn_blocking(read).await?
    }

    pub(super) async fn request(&self) -> Result<Request, String> {
        let mut bytes = Vec::new();
        loop {
            let (more, _) = self.receive().await.map_err(|error| explain(&error))?;
            bytes.extend(&more);
            match handshake::read(&mut &bytes[..]).await {
                Err(HandshakeError::Closed) if !more.is_empty() => {}
                outcome => return outcome.map_err(|error| error.to_string()),
            }
        }
    }

    pub(super) async fn answer(&self, response: &Response) -> Result<(), String> {
        let writing = async {
            let (stream, mut bytes) = (self.stream.get(), Vec::new());
            handshake::write(&mut bytes, response).await?;
            while !bytes.is_empty() {
                let send = || Ok(rustix::net::send(stream, &bytes, SendFlags::NOSIGNAL)?);
                let sent = stream.async_io(Interest::WRITABLE, send).await?;
                bytes.drain(..sent);
            }
            Ok(())
        };
        writing.await.map_err(|error| explain(&error))
    }

    pub(super) async fn send_file(&self, file: &OwnedFd) -> Result<(), String> {
        send_file(self.stream.get(), file).await.map_err(|error| explain(&error))
    }
}

struct Stream {
    /// It is `None` only while it is being dropped.
    socket: Option<UnixStream>,
    user: u32,
}

impl Stream {
    fn get(&self) -> &UnixStream {
        self.socket.as_ref().expect("it has not been dropped")
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.get().as_fd()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Nothing more can come after this.
        let _ = rustix::net::shutdown(&*self, Shutdown::Both);
        if rustix::io::ioctl_fionread(&*self) != Ok(0) {
            self.socket.take().into_iter().for_each(|socket| close_elsewhere(socket, self.user));
        }
    }
}

/// Closes a socket that may have unread bytes. Each user has one thread for that while it has such
/// sockets, so it can neither pile up threads nor delay another user.
pub(super) fn close_elsewhere(socket: UnixStream, user: u32) {
    /// A user has an entry for as long as its thread runs.
    static WAITING: parking_lot::Mutex<BTreeMap<u32, Vec<UnixStream>>> =
        parking_lot::Mutex::new(BTreeMap::new());
    let next = move || {
        let mut waiting = WAITING.lock();
        let socket = waiting.get_mut(&user)?.pop();
        if socket.is_none() {
            waiting.remove(&user);
        }
        socket
    };
    let close_all = move || std::iter::from_fn(next).for_each(drop);
    let mut waiting = WAITING.lock();
    let has_thread = waiting.contains_key(&user);
    waiting.entry(user).or_default().push(socket);
    drop(waiting);
    let thread = || std::thread::Builder::new().name("weir-close".into()).spawn(close_all);
    if !has_thread && thread().is_err() {
        close_all();
    }
}
