//! Carries connections over a medium of your own.
//!
//! A [`Link`] opens a [`Pipe`] for each of a connection's two lanes. Weir does the rest: quota,
//! chunking, congestion control, keepalive and, with TLS, encryption. Attachments travel as chunks.
//!
//! Both ends [`register`] the link under one name. A server then offers it beside the built-in
//! links, and a channel takes it if it is asked for. [`LinkKind::Auto`](crate::LinkKind::Auto) never does.
//!
//! ```
//! use std::io;
//! use std::task::{Context, Poll};
//!
//! use futures::StreamExt;
//! use futures::channel::mpsc::{Receiver, Sender, channel};
//! use weir_rpc::custom_link::{self, Handshake, Link, Pipe};
//!
//! struct Queues(Sender<Vec<u8>>, Receiver<Vec<u8>>);
//!
//! impl Pipe for Queues {
//!     fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
//!         self.0.poll_ready(cx).map(drop)
//!     }
//!
//!     fn send(&mut self, packet: Vec<u8>) {
//!         let _ = self.0.start_send(packet);
//!     }
//!
//!     fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
//!         let packet = self.1.poll_next_unpin(cx);
//!         packet.map(|packet| packet.ok_or(io::ErrorKind::UnexpectedEof.into()))
//!     }
//! }
//!
//! /// Joins two ends in one process. Each leaves the way into its queue for the other to take.
//! #[derive(Default)]
//! struct InProcess(std::sync::Mutex<Vec<Option<Sender<Vec<u8>>>>>);
//!
//! impl Link for InProcess {
//!     type Pipe = Queues;
//!
//!     async fn open(&self, handshake: &mut Handshake) -> io::Result<Queues> {
//!         let (sender, receiver) = channel(16);
//!         let own = {
//!             let mut waiting = self.0.lock().unwrap();
//!             waiting.push(Some(sender));
//!             waiting.len() - 1
//!         };
//!         let peer = handshake.exchange(&own.to_le_bytes()).await?;
//!         let peer = peer.try_into().ok().map(usize::from_le_bytes);
//!         let sender = peer.and_then(|peer| self.0.lock().unwrap().get_mut(peer)?.take());
//!         Ok(Queues(sender.ok_or(io::ErrorKind::NotFound)?, receiver))
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), weir_rpc::Error> {
//! let link = custom_link::register("in-process", InProcess::default())?;
//! let server = weir_rpc::Server::builder().bind("127.0.0.1:0").await?;
//! let builder = weir_rpc::Channel::builder(server.local_addr()).link(link);
//! tokio::spawn(server.serve());
//! assert_eq!(builder.connect().await?.link().kind(), Some(link));
//! # Ok(()) }
//! ```

pub use crate::connect::custom::{Handshake, Link, register};
pub use crate::link::pipe::Pipe;
