//! The server process of the behaviour suite.
//!
//! With no argument, its standard input is a test's [control](weir_tests::control) socket. With an
//! address, it listens there for tests on another host, and starts such a process for each.

mod host;

use std::alloc::System;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::{env, process, thread};

use rustix::process::{Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::sync::watch;
use tracing::Level;
use weir_rpc::{Channel, LocalEndpoint, Server, ServerBuilder, native};
use weir_tests::control::{Command, Report, Settings, THREADS};
use weir_tests::pb::{Order, Then, puppet_native, shapes_native, shapes_server::ShapesServer};
use weir_tests::{Geometer, Path, Puppet, payload};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn main() -> Result {
    #[cfg(feature = "async-rdma")]
    weir_async_rdma::register(|builder| builder)?;
    match env::args().nth(1) {
        Some(address) => launch_on_demand(&address),
        None => serve(File::from(io::stdin().as_fd().try_clone_to_owned()?)),
    }
}

fn launch_on_demand(address: &str) -> Result {
    for socket in TcpListener::bind(address)?.incoming() {
        let socket = OwnedFd::from(socket?);
        let mut child = process::Command::new(env::current_exe()?).stdin(socket).spawn()?;
        thread::spawn(move || child.wait());
    }
    Ok(())
}

fn serve(control: File) -> Result {
    let mut lines = BufReader::new(&control).lines().map_while(io::Result::ok);
    let answer = |value: serde_json::Value| (&control).write_all(format!("{value}\n").as_bytes());
    let Some(settings) = lines.next() else { return Ok(()) };
    let settings: Settings = serde_json::from_str(&settings)?;
    let level = if settings.verbose { Level::DEBUG } else { Level::INFO };
    tracing_subscriber::fmt().with_ansi(false).with_max_level(level).with_writer(|| Log).init();

    let mut runtime = match settings.multi_thread {
        true => tokio::runtime::Builder::new_multi_thread(),
        false => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.worker_threads(THREADS).enable_all().build()?;
    let (servers, ports) = runtime.block_on(Servers::start(&settings))?;
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));

    answer(json!(ports))?;
    for line in lines {
        // The test may have ended while it was waiting for this.
        if answer(servers.obey(serde_json::from_str(&line)?)).is_err() {
            break;
        }
    }
    Ok(())
}

struct Servers {
    endpoint: LocalEndpoint,
    runtime: tokio::runtime::Handle,
    puppet: Puppet,
    host: host::Host,
    /// Each server holds a receiver until it has returned.
    shutdown: watch::Sender<()>,
}

impl Servers {
    async fn start(settings: &Settings) -> Result<(Self, Vec<u16>)> {
        let (puppet, shutdown) = Default::default();
        let runtime = tokio::runtime::Handle::current();
        let endpoint = endpoint(settings)?;
        let host = host::Host::start(settings, &endpoint).await?;
        let servers = Self { endpoint, runtime, puppet, host, shutdown };
        let mut ports = Vec::new();
        for path in Path::ALL.into_iter().cycle().take(settings.servers) {
            let port = if ports.is_empty() { settings.port } else { 0 };
            let address = SocketAddr::new(settings.ip, port);
            let server = servers.builder(settings, path)?.bind(address).await?;
            ports.push(server.local_addr().port());
            let mut shutdown = servers.shutdown.subscribe();
            tokio::spawn(async move {
                server.serve_with_shutdown(async { drop(shutdown.changed().await) }).await.unwrap();
            });
        }
        Ok((servers, ports))
    }

    fn builder(&self, settings: &Settings, path: Path) -> Result<ServerBuilder> {
        let limit = settings.max_decoding_message_size;
        let echo = native::Service::new("suite.Bytes").raw("Echo", |bytes| async { Ok(bytes) });
        let mut server = Server::builder()
            .endpoint(self.endpoint.clone())
            .accept_grpc(settings.accept_grpc)
            .add_native_service(echo.max_decoding_message_size(limit));
        server = match path {
            Path::Tonic => server.add_service(ShapesServer::new(Geometer)),
            Path::Native | Path::Raw => server.add_native_service(shapes_native::service(Geometer)),
        };
        if let Some(link) = &settings.link {
            server = server.link(link.parse()?);
        }
        if let Some(count) = settings.shards {
            server = server.shards(count);
        }
        if let Some(tls) = &settings.tls {
            server = server.tls_config(tls.config())?;
        }
        if let Some(timeout) = settings.timeout {
            server = server.timeout(timeout);
        }
        if let Some(timeout) = settings.shutdown_timeout {
            server = server.shutdown_timeout(timeout);
        }
        if settings.spawn_always && path == Path::Native {
            let service = self.puppet.native().spawn_always();
            return Ok(server.add_native_service(service.max_decoding_message_size(limit)));
        }
        Ok(self.puppet.mount(server, path, limit))
    }

    fn obey(&self, command: Command) -> serde_json::Value {
        match command {
            Command::Report => return json!(self.report()),
            Command::Progress(tag) => return json!(self.puppet.journal.progress(&tag)),
            Command::Log => return json!(String::from_utf8_lossy(&LOG.lock().unwrap())),
            Command::Release(tag) => self.puppet.journal.release(&tag),
            Command::KeepCalling(servers) => self.host.keep_calling(servers),
            Command::Tally => return json!(self.host.take_tallies()),
            Command::Holdings => return json!(self.host.holdings()),
            Command::ListQueuePairs => return json!(host::list_queue_pairs()),
            Command::ShutDown => self.shutdown.send_replace(()),
            Command::Call(server, link, tag, size) => {
                let channel = Channel::builder(server).link(link.parse().unwrap());
                let channel = channel.endpoint(self.endpoint.clone()).connect_lazy();
                self.runtime.spawn(call_for_ever(channel, tag, size));
            }
            Command::Block(time) => {
                let (tell, has_begun) = std::sync::mpsc::channel();
                self.runtime.spawn(async move { tell.send(()).map(|()| thread::sleep(time)) });
                has_begun.recv().unwrap();
            }
            Command::Freeze => {
                // The shell stands in on the control socket, so the process also wakes if that closes.
                let script =
                    "kill -STOP $PPID; until grep -q '(stopped)' /proc/$PPID/status; do :; done
                    echo null >&0; read -r line; kill -CONT $PPID 2>&-";
                process::Command::new("sh").args(["-c", script]).status().unwrap();
            }
            Command::Kill => kill_process(getpid(), Signal::KILL).unwrap(),
        }
        json!(null)
    }

    fn report(&self) -> Report {
        let (heap, log_bytes) = (HEAP.stats(), LOG.lock().unwrap().capacity());
        let stats = self.endpoint.stats();
        let methods = stats.server.iter().map(|it| (it.path().into(), it.calls(), it.errors()));
        Report {
            connections: stats.connections,
            live_calls: stats.live_calls,
            queue_pairs: stats.queue_pairs,
            pinned_bytes: stats.pinned_bytes,
            buffered_bytes: stats.buffered_bytes,
            lent_slots: stats.lent_slots,
            open_loans: stats.open_loans,
            shed_calls: stats.shed_calls,
            packets_sent: stats.packets_sent,
            methods: methods.collect(),
            heap_bytes: heap.bytes_allocated.saturating_sub(heap.bytes_deallocated + log_bytes),
            serving: self.shutdown.receiver_count(),
            processor_time: clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap(),
        }
    }
}

async fn call_for_ever(channel: Channel, tag: String, size: usize) {
    let client = puppet_native::PuppetClient::new(channel);
    let order = Order { tag, payload: payload(size), ..Order::default() };
    let endless = Order { then: Then::Repeat.into(), ..order.clone() };
    let download = async { client.download(endless).await?.into_inner().trailers().await };
    let _ = tokio::join!(client.upload(futures::stream::repeat(order)), download);
}

fn endpoint(settings: &Settings) -> Result<LocalEndpoint> {
    let mut endpoint = LocalEndpoint::builder().pin_at_start(settings.pin_at_start);
    if let Some(wait) = &settings.wait {
        endpoint = endpoint.wait(wait.parse()?);
    }
    if let Some((interval, timeout)) = settings.keep_alive {
        endpoint = endpoint.keep_alive_interval(interval).keep_alive_timeout(timeout);
    }
    if let Some(name) = &settings.congestion {
        endpoint = endpoint.congestion(name);
    }
    if let Some(calls) = settings.max_concurrent_calls {
        endpoint = endpoint.max_concurrent_calls(calls);
    }
    if let Some(calls) = settings.max_calls_in_progress {
        endpoint = endpoint.max_calls_in_progress(calls);
    }
    if let Some(connections) = settings.max_connections {
        endpoint = endpoint.max_connections(connections);
    }
    if let Some(handshakes) = settings.max_handshakes {
        endpoint = endpoint.max_handshakes(handshakes);
    }
    if let Some(bytes) = settings.reassembly_bytes {
        endpoint = endpoint.reassembly_bytes(bytes);
    }
    if let Some(bytes) = settings.pinned_bytes {
        endpoint = endpoint.pinned_bytes(bytes);
    }
    if let Some(path) = &settings.multiplexer {
        endpoint = endpoint.multiplexer(path);
    }
    Ok(endpoint.build()?)
}

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
