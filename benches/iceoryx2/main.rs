//! Echoes of 32 bytes over iceoryx2's request-response, one at a time, with both ends polling.
//!
//! The client prints the keys of `weir bench --json` that the comparison reads. A TCP connection on
//! loopback carries no data: it tells the client that the server is ready, and the server that the
//! client is done.

use std::io::{copy, sink};
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Parser;
use hdrhistogram::Histogram;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::request_response::PortFactory;

type Payload = [u64; 4];
type Echo = PortFactory<ipc::Service, Payload, (), Payload, ()>;

#[derive(Parser)]
struct Arguments {
    /// The server's address. Without it, this is the server
    host: Option<IpAddr>,
    #[arg(long, short)]
    port: u16,
    /// How long to measure, after a warm-up of a tenth of that
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
}

fn main() -> anyhow::Result<()> {
    let Arguments { host, port, seconds } = Arguments::parse();
    set_log_level(LogLevel::Error);
    let control = match host {
        None => serve(port)?,
        Some(host) => {
            let control = TcpStream::connect((host, port))?;
            call(port, Duration::try_from_secs_f64(seconds)?)?;
            control
        }
    };
    // Each end has removed its shared memory by now, and waits until the other has too.
    control.shutdown(Shutdown::Write)?;
    copy(&mut &control, &mut sink())?;
    Ok(())
}

fn open(port: u16) -> anyhow::Result<(Node<ipc::Service>, Echo)> {
    let node = NodeBuilder::new().signal_handling_mode(SignalHandlingMode::Disabled).create()?;
    let name = ServiceName::new(&format!("weir-benches/echo/{port}"))?;
    let service = node.service_builder(&name).request_response::<Payload, Payload>();
    let service = service.open_or_create()?;
    Ok((node, service))
}

fn serve(port: u16) -> anyhow::Result<TcpStream> {
    let (_node, service) = open(port)?;
    let server = service.server_builder().create()?;
    let (control, _) = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.accept()?;
    let mut watched = control.try_clone()?;
    let client = thread::spawn(move || copy(&mut watched, &mut sink()));
    loop {
        match server.receive()? {
            Some(request) => request.loan_uninit()?.write_payload(*request).send()?,
            None if client.is_finished() => return Ok(control),
            None => {}
        }
    }
}

fn call(port: u16, duration: Duration) -> anyhow::Result<()> {
    let (_node, service) = open(port)?;
    let client = service.client_builder().create()?;
    let mut round_trips = Histogram::<u64>::new_with_max(3_600_000_000_000, 3)?;
    let mut sent = Instant::now();
    let start = sent + duration / 10;
    let end = start + duration;
    for number in 0.. {
        let pending = client.loan_uninit()?.write_payload([number; 4]).send()?;
        let reply = loop {
            if let Some(reply) = pending.receive()? {
                break reply;
            }
        };
        // As in `weir bench`, the clock is read once for each call.
        let returned = Instant::now();
        ensure!(*reply == [number; 4], "a reply differs from its request");
        if returned >= end {
            break;
        } else if returned >= start {
            round_trips.saturating_record((returned - sent).as_nanos() as u64);
        }
        sent = returned;
    }
    let rate = round_trips.len() as f64 / duration.as_secs_f64();
    let [p50, p99] = [0.5, 0.99].map(|it| round_trips.value_at_quantile(it) as f64 / 1e3);
    println!(r#"{{"errors":0,"calls_per_s":{rate},"p50_us":{p50},"p99_us":{p99}}}"#);
    Ok(())
}
