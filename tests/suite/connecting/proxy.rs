//! A layer 4 proxy on loopback, with the habits that real ones have.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::support::wire;

/// What becomes of a socket that arrives while another is open.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Excess {
    #[default]
    Passed,
    Queued,
    Closed,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Habits {
    pub(crate) excess: Excess,
    /// Neither end can tell from its addresses that the proxy is there. Loopback cannot do that, so it
    /// corrects the addresses in each socket's first `Hello`.
    pub(crate) is_transparent: bool,
    /// It hangs up on anything but HTTP/2, as etcd does.
    pub(crate) takes_only_http2: bool,
}

/// Gives its servers one socket each in turn, and calls from another address each time.
pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
    sockets: Arc<Mutex<Vec<Passage>>>,
}

/// One of its clients' sockets.
struct Passage {
    bytes: Arc<AtomicUsize>,
    task: AbortHandle,
}

impl Proxy {
    pub(crate) async fn to(servers: &[SocketAddr]) -> Self {
        Self::with(Habits::default(), servers).await
    }

    pub(crate) async fn with(habits: Habits, servers: &[SocketAddr]) -> Self {
        // This is not the address of any server.
        let listener = TcpListener::bind("127.0.0.2:0").await.unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), sockets: Arc::default() };
        let (sockets, servers) = (proxy.sockets.clone(), servers.to_vec());
        let places =
            Arc::new(Semaphore::new(if habits.excess == Excess::Passed { 1000 } else { 1 }));
        tokio::spawn(async move {
            for (server, source) in servers.into_iter().cycle().zip((10..200).cycle()) {
                let (near, _) = listener.accept().await.unwrap();
                let (bytes, places) = (Arc::<AtomicUsize>::default(), places.clone());
                let (counted, source) = (bytes.clone(), Ipv4Addr::new(127, 0, 0, source));
                let task = tokio::spawn(async move {
                    if habits.excess == Excess::Queued || places.available_permits() > 0 {
                        let _place = places.acquire().await;
                        let _ = pass_on(near, (source, server), habits, &counted).await;
                    }
                });
                sockets.lock().unwrap().push(Passage { bytes, task: task.abort_handle() });
            }
        });
        proxy
    }

    /// How much has crossed each socket that clients have opened.
    pub(crate) fn bytes(&self) -> Vec<usize> {
        self.sockets.lock().unwrap().iter().map(|it| it.bytes.load(Ordering::Relaxed)).collect()
    }

    /// Does what an idle timeout would to the sockets that have carried nothing since `before`.
    pub(crate) async fn cut_quiet_since(&self, before: &[usize]) {
        let mut cut = Vec::new();
        for (socket, &before) in self.sockets.lock().unwrap().iter().zip(before) {
            if socket.bytes.load(Ordering::Relaxed) == before {
                socket.task.abort();
                cut.push(socket.task.clone());
            }
        }
        while !cut.iter().all(AbortHandle::is_finished) {
            tokio::task::yield_now().await;
        }
    }
}

async fn pass_on(
    mut near: TcpStream,
    (source, server): (Ipv4Addr, SocketAddr),
    habits: Habits,
    bytes: &AtomicUsize,
) -> io::Result<()> {
    let mut start = [0];
    if habits.takes_only_http2 && (near.peek(&mut start).await?, start) != (1, *b"P") {
        return Ok(());
    }
    let far = TcpSocket::new_v4()?;
    if server.ip().is_loopback() {
        far.bind((source, 0).into())?;
    }
    let mut far = far.connect(server).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    if habits.is_transparent {
        // Of a field that comes twice, the second counts.
        let path = wire::Hello { path: wire::path_of(&far), ..Default::default() };
        let hello = [wire::read_body(&mut near).await, path.encode_to_vec()].concat();
        far.write_all(&wire::handshake(2, &hello)).await?;
    }
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    tokio::select! {
        ended = copy(from_near, to_far, bytes) => ended,
        ended = copy(from_far, to_near, bytes) => ended,
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    bytes: &AtomicUsize,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = from.read(&mut buffer).await? {
        bytes.fetch_add(length, Ordering::Relaxed);
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
