//! The server that is measured.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use tokio::net::TcpSocket;
use tokio::sync::Semaphore;
use weir_rpc::{LocalEndpoint, Method, Server, native};

use crate::process::{self, Process};

pub(crate) static ECHO: Method = Method::from_static("/scale.Work/Echo");
/// Keeps the processor for 500 µs.
pub(crate) static COMPUTE: Method = Method::from_static("/scale.Work/Compute");
/// Holds one of 8 permits for 4 ms.
pub(crate) static WAIT: Method = Method::from_static("/scale.Work/Wait");
/// Sleeps for 1 ms, or for 50 ms in the share of calls in which its server is slow.
pub(crate) static READ: Method = Method::from_static("/scale.Work/Read");
/// Echoes after 10 ms, as a write to a disk would hold its request.
pub(crate) static STORE: Method = Method::from_static("/scale.Work/Store");

static PERMITS: Semaphore = Semaphore::const_new(8);

pub(crate) struct Report {
    pub(crate) port: u16,
    pub(crate) connections: u64,
    pub(crate) heap_bytes: u64,
}

pub(crate) fn start() -> Result<Process> {
    start_slow(0)
}

pub(crate) fn start_slow(slow_percent: u32) -> Result<Process> {
    Process::start(&["serve", &slow_percent.to_string()])
}

pub(crate) fn report(server: &mut Process) -> Result<Report> {
    let [port, connections, heap_bytes] = server.ask()?;
    Ok(Report { port: port as u16, connections, heap_bytes })
}

pub(crate) async fn serve(slow_percent: u32) -> Result<()> {
    let endpoint = LocalEndpoint::builder().build()?;
    let work = native::Service::new("scale.Work")
        .raw("Echo", |bytes| async { Ok(bytes) })
        .raw("Store", |bytes| async {
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok(bytes)
        })
        .raw("Compute", |_| async {
            let started = Instant::now();
            while started.elapsed() < Duration::from_micros(500) {}
            Ok(Bytes::new())
        })
        .raw("Read", move |_| async move {
            let millis = if fastrand::u32(..100) < slow_percent { 50 } else { 1 };
            tokio::time::sleep(Duration::from_millis(millis)).await;
            Ok(Bytes::new())
        })
        .raw("Wait", |_| async {
            let _permit = PERMITS.acquire().await;
            tokio::time::sleep(Duration::from_millis(4)).await;
            Ok(Bytes::new())
        });
    // Every loopback address and no other, so that one client can have many connections.
    let socket = TcpSocket::new_v4()?;
    socket.bind_device(Some(b"lo"))?;
    socket.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
    let server = Server::builder().endpoint(endpoint.clone()).add_native_service(work);
    let server = server.listener(socket.listen(1024)?)?;
    let port = server.local_addr().port();
    tokio::spawn(server.serve());
    process::answer(move || {
        let (connections, heap) = (endpoint.stats().connections, crate::HEAP.stats());
        format!("{port} {connections} {}", heap.bytes_allocated - heap.bytes_deallocated)
    })
    .await
}
