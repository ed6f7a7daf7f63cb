//! Answers the requests that this host's processes make on the Unix socket.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use scopeguard::defer;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::MultiplexerStats;
use super::peering::Peering;
use super::process::{ProcessSocket, close_elsewhere};
use super::switch::{Doorbells, Tenant, Ticket, Tickets, TrunkInfo};
use crate::connect::sessions::control::{Ask, Attach, Open, Response, SessionOffer};
use crate::connect::{AcceptErrors, handshake};
use crate::error::explain;
use crate::link::shm::segment::MultiplexerSegment;
use crate::link::{LinkKind, Token};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The most open requests of one process, and the most segments that it has in one group.
const MAX_SOCKETS: usize = 2048;

pub(super) struct Control {
    peering: Arc<Peering>,
    tickets: Tickets,
    /// The port on which other multiplexers connect.
    port: u16,
    /// Those who may attach, besides the multiplexer's own user and root.
    guests: HashSet<u32>,
    processes: Mutex<HashMap<Tenant, Weak<Process>>>,
    /// How many servers have registered each port.
    ports: Mutex<BTreeMap<u16, usize>>,
}

/// What all the sockets of one process share.
struct Process {
    requests: Semaphore,
    reading: Arc<tokio::sync::Mutex<()>>,
}

/// The process at the other end of a socket, as the kernel knows it.
#[derive(Clone, Copy)]
struct Credentials {
    user: u32,
    /// None if it is in a namespace that the multiplexer cannot see.
    pid: Option<i32>,
}

impl Credentials {
    fn tenant(self) -> Tenant {
        Tenant(u64::from(self.user) << 32 | self.pid.unwrap_or(0) as u64)
    }

    fn is_operator(self) -> bool {
        self.user == 0 || self.user == rustix::process::geteuid().as_raw()
    }
}

impl Control {
    pub(super) fn new(
        peering: Arc<Peering>,
        tickets: Tickets,
        port: u16,
        guests: HashSet<u32>,
    ) -> Self {
        Self {
            peering,
            tickets,
            port,
            guests,
            processes: Mutex::default(),
            ports: Mutex::default(),
        }
    }

    pub(super) async fn run(self, listener: &UnixListener) -> Infallible {
        let (this, mut tasks) = (Arc::new(self), JoinSet::new());
        let mut errors = AcceptErrors::default();
        loop {
            tokio::select! {
                Some(_) = tasks.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((socket, _)) => drop(tasks.spawn(this.clone().receive(socket))),
                    Err(error) => errors.back_off(&error).await,
                },
            }
        }
    }

    async fn receive(self: Arc<Self>, socket: UnixStream) {
        let credentials = socket
            .peer_cred()
            .map(|it| Credentials { user: it.uid(), pid: it.pid().filter(|&pid| pid > 0) });
        let Ok(client) = credentials else { return close_elsewhere(socket, u32::MAX) };
        let process = self.process(client.tenant());
        let socket = ProcessSocket::new(socket, client.user, process.reading.clone());
        if let Err(cause) = self.serve(&socket, client, &process).await {
            tracing::warn!(pid = client.pid, user = client.user, cause, "request refused");
            let _ = socket.answer(&Response::refusing(&cause)).await;
        }
    }

    fn process(&self, tenant: Tenant) -> Arc<Process> {
        let mut processes = self.processes.lock();
        processes.get(&tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            processes.retain(|_, process| process.strong_count() > 0);
            let (requests, reading) = (Semaphore::new(MAX_SOCKETS), Arc::default());
            let process = Arc::new(Process { requests, reading });
            processes.insert(tenant, Arc::downgrade(&process));
            process
        })
    }

    async fn serve(
        &self,
        socket: &ProcessSocket,
        client: Credentials,
        process: &Process,
    ) -> Result<(), String> {
        let user = client.user;
        if !client.is_operator() && !self.guests.contains(&user) {
            return Err(format!("user {user} may not attach; start it with --allow-user {user}"));
        }
        let permit = process.requests.try_acquire().map_err(|_| {
            format!("the process has {MAX_SOCKETS} requests open, which is the limit")
        })?;
        let request = timeout(REQUEST_TIMEOUT, socket.request()).await;
        let request =
            request.map_err(|_| format!("the process said nothing for {REQUEST_TIMEOUT:?}"))??;
        match request.ask.ok_or("the request is unknown to this version")? {
            Ask::Attach(attach) => {
                // Segments have a limit of their own.
                drop(permit);
                self.attach(socket, client, attach).await
            }
            Ask::Register(port) => self.register(socket, client, port).await,
            Ask::Expect(()) => self.expect(socket).await,
            Ask::Open(open) => self.open(socket, client, open).await,
            Ask::Report(()) => self.report(socket, client).await,
        }
    }

    /// Gives the process a segment, and reads its socket for the switch until either hangs up.
    async fn attach(
        &self,
        socket: &ProcessSocket,
        client: Credentials,
        attach: Attach,
    ) -> Result<(), String> {
        let (group, tenant) = (self.peering.groups.get(attach.group as usize), client.tenant());
        let group = group.ok_or("it has no such group")?;
        if group.inspect(|switch| switch.segments_of(tenant)) >= MAX_SOCKETS {
            return Err(format!(
                "the process has {MAX_SOCKETS} endpoints attached, which is the limit"
            ));
        }
        let begin = || {
            let ((segment, file), doorbells) =
                (MultiplexerSegment::create()?, Doorbells::new(socket.share())?);
            let files = [file, doorbells.eventfd().try_clone_to_owned()?];
            Ok((group.with(|it| it.attach((tenant, attach.endpoint), segment, doorbells))?, files))
        };
        let (id, files) = begin().map_err(|error| explain(&error))?;
        defer!(group.with(|switch| switch.hang_up(id)));
        socket.answer(&Response::default()).await?;
        for file in files {
            socket.send_file(&file).await?;
        }
        tracing::info!(pid = client.pid, user = client.user, "attached");
        while let Ok((notices, file)) = socket.receive().await
            && !notices.is_empty()
        {
            group.with(|switch| switch.handle_notices(id, &notices, file));
        }
        Ok(())
    }

    async fn register(
        &self,
        socket: &ProcessSocket,
        client: Credentials,
        port: u32,
    ) -> Result<(), String> {
        let port = u16::try_from(port).map_err(|_| format!("{port} is not a port"))?;
        *self.ports.lock().entry(port).or_default() += 1;
        defer! {
            let mut ports = self.ports.lock();
            let others = ports.remove(&port).map(|servers| servers - 1).filter(|&it| it > 0);
            ports.extend(others.map(|others| (port, others)));
        }
        socket.answer(&Response::default()).await?;
        tracing::info!(pid = client.pid, user = client.user, port, "registered");
        socket.readable().await;
        Ok(())
    }

    /// A secret for a session, which is withdrawn when the result is dropped unless it has been taken.
    fn claim(&self) -> Result<impl std::ops::Deref<Target = u64>, String> {
        let claim = Token::random().map_err(|error| error.to_string())?.low_bits();
        let withdraw = |claim| {
            let holders =
                self.peering.groups.iter().filter(|it| it.inspect(|it| it.has_claim(claim)));
            holders.for_each(|group| group.with(|switch| switch.withdraw(claim)));
        };
        Ok(scopeguard::guard(claim, withdraw))
    }

    async fn expect(&self, socket: &ProcessSocket) -> Result<(), String> {
        let (claim, ticket) = (self.claim()?, Token::random().map_err(|error| error.to_string())?);
        let (arrival, arrived) = oneshot::channel();
        self.tickets.lock().insert(ticket, Ticket { claim: *claim, arrival });
        defer!(drop(self.tickets.lock().remove(&ticket)));
        let (ticket, port) = (ticket.to_bytes().into(), self.port.into());
        socket.answer(&Response { ticket, port, ..Response::default() }).await?;
        tokio::select! {
            Ok(trunk) = arrived => offer(socket, *claim, &trunk, "the choice of the client's multiplexer").await,
            () = socket.readable() => Ok(()),
        }
    }

    async fn open(
        &self,
        socket: &ProcessSocket,
        client: Credentials,
        open: Open,
    ) -> Result<(), String> {
        let address = open.address.parse().map_err(|_| "the request has no valid address")?;
        let ticket = Token::from_slice(&open.ticket).ok_or("the server gave no valid ticket")?;
        if open.could_use_shm && self.peering.link == LinkKind::Auto {
            return socket.answer(&Response::default()).await;
        }
        let claim = self.claim()?;
        // A trunk may close as idle just when it is found.
        for _ in 0..2 {
            let (trunk, reason) = tokio::select! {
                dialed = self.peering.trunk_to(address) => dialed?,
                () = socket.readable() => return Ok(()),
            };
            let group = self.peering.groups.get(trunk.group);
            if group
                .is_some_and(|it| it.with(|it| it.open(&trunk, client.tenant(), ticket, *claim)))
            {
                return offer(socket, *claim, &trunk, &reason).await;
            }
        }
        Err(format!("the multiplexer at {address} keeps closing the connection"))
    }

    async fn report(&self, socket: &ProcessSocket, client: Credentials) -> Result<(), String> {
        if !client.is_operator() {
            return Err("only its own user and root may read its statistics".into());
        }
        let (mut stats, mut endpoints) = (MultiplexerStats::default(), HashSet::new());
        for group in self.peering.groups.iter() {
            group.inspect(|switch| endpoints.extend(switch.count(&mut stats)));
        }
        stats.endpoints = endpoints.len() as u64;
        stats.ports = self.ports.lock().keys().copied().collect();
        stats.threads = self.peering.groups.threads() as u64;
        stats.pinned_bytes = self.peering.budget.pinned_bytes();
        socket.answer(&Response { report: stats.encode(), ..Response::default() }).await
    }
}

/// Tells a process of its session, and waits until it has taken that or given up.
async fn offer(
    socket: &ProcessSocket,
    claim: u64,
    trunk: &TrunkInfo,
    reason: &str,
) -> Result<(), String> {
    let session = Some(SessionOffer {
        claim,
        group: trunk.group as u32,
        trunk: trunk.id.0,
        link: trunk.link.name().into(),
        reason: handshake::shorten(reason),
        is_encrypted: trunk.is_encrypted,
    });
    socket.answer(&Response { session, ..Response::default() }).await?;
    socket.readable().await;
    Ok(())
}
