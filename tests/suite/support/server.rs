//! The servers that tests call.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::{self, Child};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio::sync::Mutex;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server};
use weir_tests::control::{Command, Report, Settings};
use weir_tests::{Path, Progress};

use super::{ANY_PORT, Client, KIB, Replies, connect, until, wait};

/// Where `weir-test-server` listens, if the servers are to run on another host.
const REMOTE_HOST: &str = "WEIR_TEST_HOST";

#[cfg(not(feature = "async-rdma"))]
const PROGRAM: &str = env!("CARGO_BIN_EXE_weir-test-server");
#[cfg(feature = "async-rdma")]
const PROGRAM: &str = env!("CARGO_BIN_EXE_async-rdma-test-server");

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

/// The kinds of service that differ in where their handlers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Native,
    SpawnAlways,
    Tonic,
}

impl Service {
    pub(crate) const ALL: [Self; 3] = [Self::Native, Self::SpawnAlways, Self::Tonic];
}

/// A process with a server for each path. It ends when this is dropped.
pub(crate) struct ServerProcess {
    link: LinkKind,
    pub(crate) addresses: Vec<SocketAddr>,
    /// The address at which it reaches the test's own host.
    pub(crate) our_ip: IpAddr,
    control: Mutex<BufReader<Box<dyn Socket>>>,
    /// None if it runs on another host.
    child: Option<Child>,
}

impl ServerProcess {
    pub(crate) async fn start(link: LinkKind) -> Self {
        Self::with(link, Settings::default()).await
    }

    /// `link` is what its clients ask for.
    pub(crate) async fn with(link: LinkKind, settings: Settings) -> Self {
        Self::on(std::env::var(REMOTE_HOST).ok(), link, settings).await
    }

    /// A process on a multi-thread runtime. The path names its server with this kind of service.
    pub(crate) async fn multi_thread(link: LinkKind, service: Service) -> (Self, Path) {
        println!("{service:?} service");
        let spawn_always = service == Service::SpawnAlways;
        let settings = Settings { multi_thread: true, spawn_always, ..Settings::default() };
        let path = if service == Service::Tonic { Path::Tonic } else { Path::Native };
        (Self::with(link, settings).await, path)
    }

    /// A process on the test's own host, wherever the others are.
    pub(crate) async fn here(link: LinkKind, settings: Settings) -> Self {
        Self::on(None, link, settings).await
    }

    async fn on(host: Option<String>, link: LinkKind, mut settings: Settings) -> Self {
        let mut our_ip = Ipv4Addr::LOCALHOST.into();
        let (socket, child): (Box<dyn Socket>, _) = match host {
            Some(host) => {
                let socket = TcpStream::connect(host).await.unwrap();
                settings.ip = socket.peer_addr().unwrap().ip();
                our_ip = socket.local_addr().unwrap().ip();
                (Box::new(socket), None)
            }
            None => {
                let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
                let mut command = process::Command::new(PROGRAM);
                let child = command.stdin(OwnedFd::from(theirs)).spawn().unwrap();
                ours.set_nonblocking(true).unwrap();
                (Box::new(UnixStream::from_std(ours).unwrap()), Some(child))
            }
        };
        let control = Mutex::new(BufReader::new(socket));
        let mut server = Self { link, addresses: Vec::new(), our_ip, control, child };
        let ports: Vec<u16> = server.ask(&settings).await;
        server.addresses = ports.into_iter().map(|port| (settings.ip, port).into()).collect();
        server
    }

    /// The answer is empty if the process has ended.
    async fn exchange(&self, question: &impl Serialize) -> String {
        let mut control = self.control.lock().await;
        let question = serde_json::to_string(question).unwrap() + "\n";
        control.write_all(question.as_bytes()).await.unwrap();
        let mut answer = String::new();
        control.read_line(&mut answer).await.unwrap();
        answer
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, question: &impl Serialize) -> T {
        serde_json::from_str(&self.exchange(question).await).expect("the server process has died")
    }

    /// The address of the first server, which has tonic's stubs.
    pub(crate) fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    pub(crate) async fn channel(&self, path: Path) -> Channel {
        connect(self.link, Channel::builder(self.addresses[path as usize])).await
    }

    /// A native client of the first server.
    pub(crate) async fn client(&self) -> Client {
        Client::new(Path::Native, self.channel(Path::Tonic).await)
    }

    /// A client of each path for each server. They are named in the output as they are taken.
    pub(crate) async fn clients(&self) -> impl Iterator<Item = Client> + use<> {
        let mut clients = Vec::new();
        for path in Path::ALL {
            for mut client in Client::all(&self.channel(path).await) {
                client.name += &format!("-to-{path:?}");
                clients.push(client);
            }
        }
        clients.into_iter().inspect(|client| println!("{}", client.name))
    }

    /// A native client of each server, from this endpoint, and so on a connection each.
    pub(crate) async fn clients_from(&self, endpoint: &LocalEndpoint) -> Vec<Client> {
        let mut clients = Vec::new();
        for address in &self.addresses {
            let builder = Channel::builder(address).endpoint(endpoint.clone());
            clients.push(Client::new(Path::Native, connect(self.link, builder).await));
        }
        clients
    }

    /// A native client with its own small endpoint, and so its own connection.
    pub(crate) async fn separate_client(&self, path: Path) -> Client {
        let builder = Channel::builder(self.addresses[path as usize]).endpoint(small_endpoint());
        Client::new(Path::Native, connect(self.link, builder).await)
    }

    pub(crate) async fn report(&self) -> Report {
        self.ask(&Command::Report).await
    }

    /// The pages of shared memory that it has touched and not given back, if it is on this host.
    pub(crate) fn resident_shared_bytes(&self) -> usize {
        self.status_bytes("RssShmem:")
    }

    /// The same for its own memory.
    pub(crate) fn resident_private_bytes(&self) -> usize {
        self.status_bytes("RssAnon:")
    }

    fn status_bytes(&self, field: &str) -> usize {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.child.as_ref().unwrap().id()));
        let status = status.unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
    }

    pub(crate) async fn log(&self) -> String {
        self.ask(&Command::Log).await
    }

    pub(crate) async fn progress(&self, tag: &str) -> Progress {
        self.ask(&Command::Progress(tag.into())).await
    }

    pub(crate) async fn until(&self, holds: impl Fn(&Report) -> bool) -> Report {
        until(async || self.report().await, holds).await
    }

    pub(crate) async fn until_tag(&self, tag: &str, holds: impl Fn(&Progress) -> bool) -> Progress {
        until(async || self.progress(tag).await, holds).await
    }

    /// Waits for a line of the log that has all of these parts.
    pub(crate) async fn until_logged(&self, parts: &[&str]) {
        let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
        until(async || self.log().await, |log| log.lines().any(has_all)).await;
    }

    /// Waits until neither it nor this runtime's default endpoint holds anything for a call.
    pub(crate) async fn until_no_calls_are_left(&self) {
        self.until(|report| report.live_calls == 0 && report.buffered_bytes == 0).await;
        let channel = self.channel(Path::Tonic).await;
        until(async || channel.stats(), |it| it.live_calls == 0 && it.buffered_bytes == 0).await;
    }

    pub(crate) async fn release(&self, tag: &str) {
        self.ask(&Command::Release(tag.into())).await
    }

    pub(crate) async fn shut_down(&self) {
        self.ask(&Command::ShutDown).await
    }

    /// Makes it a client that sends and fetches messages of this size for ever.
    pub(crate) async fn call(&self, server: SocketAddr, tag: &str, size: usize) {
        self.ask(&Command::Call(server, self.link.to_string(), tag.into(), size)).await
    }

    pub(crate) async fn block(&self, time: Duration) {
        self.ask(&Command::Block(time)).await
    }

    /// Nothing but `thaw` may be asked of it next.
    pub(crate) async fn freeze(&self) {
        self.ask(&Command::Freeze).await
    }

    pub(crate) async fn thaw(&self) {
        self.ask(&()).await
    }

    pub(crate) async fn kill(self) {
        assert_eq!(self.exchange(&Command::Kill).await, "");
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// A call that stays open while something else happens to its server.
pub(crate) struct Bystander(Client, Replies);

impl Bystander {
    pub(crate) async fn join(server: &ServerProcess) -> Self {
        let client = server.client().await;
        let replies = client.download(wait("bystander")).await.unwrap().into_inner();
        Self(client, replies)
    }

    /// Checks that its connection still works, and is the only one left.
    pub(crate) async fn assert_unharmed(mut self, server: &ServerProcess) {
        server.release("bystander").await;
        self.1.assert_rest(&[8]).await;
        self.0.assert_echoes(100 * KIB).await;
        server.until(|report| report.connections == 1).await;
        server.until_no_calls_are_left().await;
    }
}

/// An endpoint of which several fit in the `memlock` limit of a Soft-RoCE guest.
pub(crate) fn small_endpoint() -> LocalEndpoint {
    LocalEndpoint::builder().pinned_bytes(512 << 10).build().unwrap()
}

/// Runs a server on the test's own runtime, and connects to it.
pub(crate) async fn serve_here(link: LinkKind, server: Result<Server, weir_rpc::Error>) -> Channel {
    let server = server.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    connect(link, Channel::builder(address)).await
}

/// A port that refuses connections while no server is on it, and that nobody else is given.
pub(crate) struct ReservedPort(TcpSocket);

impl ReservedPort {
    pub(crate) fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(ANY_PORT.parse().unwrap()).unwrap();
        Self(socket)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    /// For a process with one server, on this port.
    pub(crate) fn settings(&self) -> Settings {
        Settings { port: self.address().port(), servers: 1, ..Settings::default() }
    }
}
