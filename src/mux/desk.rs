//! Answers the requests of this host's processes.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use scopeguard::{ScopeGuard, defer, guard};
use slotmap::Key;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::hub::{Hub, Ticket};
use super::switch::{Refusal, SessionKey, Tenant};
use super::trunk::{Dialer, Pass};
use crate::connect::AcceptErrors;
use crate::connect::tunnel::control::{self, Ask, Request, Response, Tunnel};
use crate::error::explain;
use crate::link::Token;
use crate::link::shm::{Broken, Duct};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Attachments, registrations and unfinished requests of one process, each of which has a socket.
const MAX_SOCKETS: usize = 2048;
const ABANDONED: &str = "the connection was abandoned in its handshake";

pub(super) struct Desk {
    pub(super) hub: Arc<Hub>,
    /// The port on which other multiplexers connect.
    pub(super) port: u16,
    pub(super) dialer: Dialer,
    /// Those who may attach, besides the multiplexer's own user and root.
    pub(super) guests: HashSet<u32>,
    pub(super) open_sockets: Mutex<HashMap<Tenant, usize>>,
}

/// The process at the other end of a socket, as the kernel knows it.
#[derive(Clone, Copy)]
struct Visitor {
    user: u32,
    /// None if it is in a namespace that the multiplexer cannot see.
    pid: Option<i32>,
}

impl Visitor {
    fn tenant(self) -> Tenant {
        Tenant(u64::from(self.user) << 32 | self.pid.unwrap_or(0) as u64)
    }

    fn is_operator(self) -> bool {
        self.user == 0 || self.user == rustix::process::geteuid().as_raw()
    }
}

impl Desk {
    pub(super) async fn run(self, listener: &UnixListener) -> Infallible {
        let (desk, mut visits) = (Arc::new(self), JoinSet::new());
        let mut errors = AcceptErrors::default();
        loop {
            tokio::select! {
                Some(_) = visits.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((socket, _)) => drop(visits.spawn(desk.clone().receive(socket))),
                    Err(error) => errors.back_off(&error).await,
                },
            }
        }
    }

    async fn receive(self: Arc<Self>, mut socket: UnixStream) {
        let Ok(credentials) = socket.peer_cred() else { return };
        let visitor =
            Visitor { user: credentials.uid(), pid: credentials.pid().filter(|&it| it > 0) };
        let sockets = self.count_socket(visitor.tenant(), 1);
        defer! { self.count_socket(visitor.tenant(), -1); }
        let outcome = match self.hear(&mut socket, visitor, sockets).await {
            Ok(Ask::Attach(())) => return self.attach(socket, visitor).await,
            Ok(Ask::Register(port)) => self.register(&mut socket, visitor, port).await,
            Ok(Ask::Expect(tunnel)) => self.expect(&mut socket, tunnel).await,
            Ok(Ask::Open(tunnel)) => self.open(&mut socket, visitor, tunnel).await,
            Ok(Ask::Report(())) => self.report(&mut socket, visitor).await,
            Err(cause) => Err(cause),
        };
        if let Err(cause) = outcome {
            tracing::warn!(pid = visitor.pid, user = visitor.user, cause, "request refused");
            let _ = control::write(&mut socket, &Response::refusing(&cause)).await;
        }
    }

    fn count_socket(&self, tenant: Tenant, change: isize) -> usize {
        let mut open_sockets = self.open_sockets.lock();
        let count = open_sockets.remove(&tenant).unwrap_or(0).wrapping_add_signed(change);
        open_sockets.extend((count > 0).then_some((tenant, count)));
        count
    }

    async fn hear(
        &self,
        socket: &mut UnixStream,
        visitor: Visitor,
        sockets: usize,
    ) -> Result<Ask, String> {
        let user = visitor.user;
        if !visitor.is_operator() && !self.guests.contains(&user) {
            return Err(format!("user {user} may not attach; start it with --allow-user {user}"));
        }
        if sockets > MAX_SOCKETS {
            return Err(format!("the process has {MAX_SOCKETS} requests open, which is the limit"));
        }
        let request = timeout(REQUEST_TIMEOUT, control::read::<Request>(socket)).await;
        let request =
            request.map_err(|_| format!("the process said nothing for {REQUEST_TIMEOUT:?}"))??;
        request.ask.ok_or_else(|| "the request is unknown to this version".into())
    }

    async fn attach(&self, mut socket: UnixStream, visitor: Visitor) {
        let Visitor { user, pid } = visitor;
        let Ok(secret) = Token::random() else { return };
        // Before the answer, since the process's next request can follow that at once.
        let process = self.hub.with(|tables| {
            let process = tables.relay.switch.add_process();
            tables.secrets.insert(secret, process);
            process
        });
        defer!(self.hub.with(|tables| {
            tables.secrets.remove(&secret);
            tables.relay.switch.remove_process(process, ABANDONED);
        }));
        let sharing = async {
            let response = Response { token: secret.to_bytes().into(), ..Response::default() };
            control::write(&mut socket, &response).await?;
            Duct::offer(socket).await.map_err(|error| explain(&error))
        };
        let duct = match sharing.await {
            Ok(duct) => duct,
            Err(cause) => return tracing::warn!(pid, user, cause, "cannot attach a process"),
        };
        tracing::info!(pid, user, "attached");
        match self.hub.with(|tables| tables.relay.attach(process, duct)).await {
            Ok(Broken::Closed) | Err(_) => tracing::info!(pid, user, "detached"),
            Ok(cause) => tracing::warn!(pid, user, %cause, "detached"),
        }
    }

    async fn register(
        &self,
        socket: &mut UnixStream,
        visitor: Visitor,
        port: u32,
    ) -> Result<(), String> {
        let port = u16::try_from(port).map_err(|_| format!("{port} is not a port"))?;
        self.hub.with(|tables| *tables.ports.entry(port).or_default() += 1);
        defer!(self.hub.with(|tables| match tables.ports.get_mut(&port) {
            Some(servers @ 2..) => *servers -= 1,
            _ => drop(tables.ports.remove(&port)),
        }));
        control::write(socket, &Response::default()).await?;
        tracing::info!(pid = visitor.pid, user = visitor.user, port, "registered");
        let _ = socket.read_u8().await;
        Ok(())
    }

    /// Starts a session, which ends again unless the guard is defused.
    fn begin(
        &self,
        tunnel: &Tunnel,
    ) -> Result<ScopeGuard<SessionKey, impl FnOnce(SessionKey)>, String> {
        let session = self.hub.with(|tables| {
            let process = Token::from_slice(&tunnel.secret).and_then(|it| tables.secrets.get(&it));
            tables.relay.switch.begin(*process.ok_or(Refusal::Detached)?, tunnel.handle)
        });
        let leave = |session| self.hub.with(|tables| tables.relay.switch.leave(session, ABANDONED));
        Ok(guard(session.map_err(|refusal| refusal.to_string())?, leave))
    }

    async fn expect(&self, socket: &mut UnixStream, tunnel: Tunnel) -> Result<(), String> {
        let session = self.begin(&tunnel)?;
        let ticket = Token::random().map_err(|error| error.to_string())?;
        let (arrival, arrived) = oneshot::channel();
        self.hub
            .with(|tables| tables.tickets.insert(ticket, Ticket { session: *session, arrival }));
        defer!(drop(self.hub.with(|tables| tables.tickets.remove(&ticket))));
        let (token, port) = (ticket.to_bytes().into(), self.port.into());
        control::write(socket, &Response { token, port, ..Response::default() }).await?;
        let peer = tokio::select! {
            Ok(peer) = arrived => peer,
            _ = socket.read_u8() => return Ok(()),
        };
        let reason = format!("the choice of the multiplexer at {}", peer.remote_addr.ip());
        control::write(
            socket,
            &Response::granting(session.data().as_ffi(), peer.link, &reason, peer.is_encrypted),
        )
        .await?;
        ScopeGuard::into_inner(session);
        Ok(())
    }

    async fn open(
        &self,
        socket: &mut UnixStream,
        visitor: Visitor,
        tunnel: Tunnel,
    ) -> Result<(), String> {
        let address = tunnel.address.parse().map_err(|_| "the request has no valid address")?;
        let ticket = Token::from_slice(&tunnel.ticket).ok_or("the server gave no valid ticket")?;
        let session = self.begin(&tunnel)?;
        let tenant = visitor.tenant();
        let choice = tokio::select! {
            choice = self.dialer.open(&self.hub, address, *session, Pass { ticket, tenant }) => choice?,
            _ = socket.read_u8() => return Ok(()),
        };
        let response = Response::granting(
            session.data().as_ffi(),
            choice.kind().unwrap_or_default(),
            choice.reason(),
            choice.is_encrypted(),
        );
        control::write(socket, &response).await?;
        ScopeGuard::into_inner(session);
        Ok(())
    }

    async fn report(&self, socket: &mut UnixStream, visitor: Visitor) -> Result<(), String> {
        if !visitor.is_operator() {
            return Err("only its own user and root may read its statistics".into());
        }
        let response = Response { report: self.hub.stats().encode(), ..Response::default() };
        control::write(socket, &response).await
    }
}
