//! The sockets on which connections begin: TCP, or those of a simulated network.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};

#[cfg(feature = "fault-injection")]
use super::network;

pub(crate) enum Stream {
    Tcp(TcpStream),
    #[cfg(feature = "fault-injection")]
    Simulated(Box<network::Socket>),
}

/// Evaluates the same expression for whichever socket a stream is.
macro_rules! either {
    ($stream:expr, $socket:ident => $work:expr) => {
        match $stream {
            Stream::Tcp($socket) => $work,
            #[cfg(feature = "fault-injection")]
            Stream::Simulated($socket) => $work,
        }
    };
}

impl Stream {
    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        either!(self, socket => socket.local_addr())
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        either!(self, socket => socket.peer_addr())
    }

    #[cfg(feature = "tls")]
    pub(crate) async fn peek(&mut self, into: &mut [u8]) -> io::Result<usize> {
        either!(self, socket => socket.peek(into).await)
    }

    pub(crate) fn as_tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Tcp(socket) => Some(socket),
            #[cfg(feature = "fault-injection")]
            Self::Simulated(_) => None,
        }
    }

    pub(crate) fn into_tcp(self) -> Result<TcpStream, String> {
        match self {
            Self::Tcp(socket) => Ok(socket),
            #[cfg(feature = "fault-injection")]
            Self::Simulated(_) => Err("a simulated host has no TCP".into()),
        }
    }

    pub(crate) fn set_nodelay(&self) -> io::Result<()> {
        self.as_tcp().map_or(Ok(()), |socket| socket.set_nodelay(true))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_read(cx, into))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_write_vectored(cx, parts))
    }

    fn is_write_vectored(&self) -> bool {
        either!(self, socket => socket.is_write_vectored())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_shutdown(cx))
    }
}

pub(crate) enum Listener {
    Tcp(TcpListener),
    #[cfg(feature = "fault-injection")]
    Simulated(network::Listener),
}

impl Listener {
    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Tcp(listener) => listener.local_addr(),
            #[cfg(feature = "fault-injection")]
            Self::Simulated(listener) => Ok(listener.local_addr),
        }
    }

    pub(crate) async fn accept(&mut self) -> io::Result<(Stream, SocketAddr)> {
        match self {
            Self::Tcp(listener) => {
                listener.accept().await.map(|(socket, client)| (Stream::Tcp(socket), client))
            }
            #[cfg(feature = "fault-injection")]
            Self::Simulated(listener) => {
                let socket = listener.accept().await;
                socket.peer_addr().map(|client| (Stream::Simulated(socket.into()), client))
            }
        }
    }
}
