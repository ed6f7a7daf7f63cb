//! What the process can be besides a server: a multiplexer, or a client that never stops calling.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::Handle;
use tonic::{Code, Request};
use weir_rpc::codec::Raw;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Method, Multiplexer, native};
use weir_tests::control::{Holdings, Settings, Tally};

static ECHO: Method = Method::from_static("/suite.Bytes/Echo");

pub(crate) struct Host {
    runtime: Handle,
    endpoint: LocalEndpoint,
    link: LinkKind,
    multiplexer: Option<PathBuf>,
    tallies: Arc<Mutex<Vec<Tally>>>,
}

impl Host {
    pub(crate) async fn start(
        settings: &Settings,
        endpoint: &LocalEndpoint,
    ) -> crate::Result<Self> {
        let link = settings.link.as_deref().unwrap_or("auto").parse()?;
        let multiplexer = settings.multiplexer.clone();
        if let Some(path) = multiplexer.as_ref().filter(|_| settings.is_multiplexer) {
            let trunks = LocalEndpoint::builder().wait(weir_rpc::Wait::Event);
            let builder = Multiplexer::builder(path).link(link).endpoint(trunks);
            tokio::spawn(builder.bind(std::net::SocketAddr::new(settings.ip, 0)).await?.serve());
        }
        let (runtime, endpoint) = (Handle::current(), endpoint.clone());
        Ok(Self { runtime, endpoint, link, multiplexer, tallies: Arc::default() })
    }

    pub(crate) fn keep_calling(&self, servers: Vec<(SocketAddr, Duration)>) {
        *self.tallies.lock().unwrap() = vec![Tally::default(); servers.len()];
        for (index, (server, pause)) in servers.into_iter().enumerate() {
            let channel = Channel::builder(server).link(self.link).endpoint(self.endpoint.clone());
            let client = native::Client::new(channel.connect_lazy());
            self.runtime.spawn(call_for_ever(client, pause, self.tallies.clone(), index));
        }
    }

    pub(crate) fn take_tallies(&self) -> Vec<Tally> {
        self.tallies.lock().unwrap().iter_mut().map(std::mem::take).collect()
    }

    pub(crate) fn holdings(&self) -> Holdings {
        let path = self.multiplexer.as_ref().unwrap();
        let stats = self.runtime.block_on(Multiplexer::stats_of(path)).unwrap();
        Holdings {
            endpoints: stats.endpoints,
            ports: stats.ports.len(),
            sessions: stats.sessions,
            buffered_bytes: stats.buffered_bytes,
        }
    }
}

/// No two calls have the same payload, so a reply that has gone astray is noticed.
async fn call_for_ever(
    client: native::Client,
    pause: Duration,
    tallies: Arc<Mutex<Vec<Tally>>>,
    index: usize,
) {
    for size in [32, 1000, 32, 4550, 32, 32, 32, 40_000].into_iter().cycle() {
        let payload = Bytes::from(fastrand::u64(..).to_le_bytes().repeat(size / 8));
        let outcome = client.unary::<Raw, _, Bytes>(&ECHO, Request::new(payload.clone())).await;
        match (&outcome, &mut tallies.lock().unwrap()[index]) {
            (Ok(reply), tally) if *reply.get_ref() == payload => tally.right += 1,
            (Ok(_), tally) => tally.wrong.push("another payload".into()),
            (Err(status), _) if weir_rpc::was_never_sent(status) => {}
            (Err(status), tally) if status.code() == Code::Unavailable => tally.may_have_run += 1,
            (Err(status), tally) => tally.wrong.push(status.to_string()),
        }
        let pause = if outcome.is_ok() { pause } else { pause.max(Duration::from_millis(50)) };
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
}

pub(crate) fn list_queue_pairs() -> String {
    let output = Command::new("rdma").args(["resource", "show", "qp"]).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}
