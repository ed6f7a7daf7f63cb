//! Stock tonic over loopback TCP, under the same load generator and pinning as `weir bench`.

use std::process::Command;
use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::{Builder, Runtime};
use tonic::Status;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};

use crate::echo::proto::tonic_client::TonicClient;
use crate::echo::proto::tonic_server::TonicServer;
use crate::echo::proto::{Payload, UsageRequest};
use crate::echo::{Echo, process_cpu_time};
use crate::load::{Caller, Load};
use crate::process::{ServerProcess, exit_with_parent};
use crate::quantity;

/// Without these, glibc gives each large buffer back to the kernel, which halves tonic's bulk rate.
pub(crate) const MALLOC_TUNING: [(&str, &str); 2] =
    [("MALLOC_MMAP_THRESHOLD_", "33554432"), ("MALLOC_TRIM_THRESHOLD_", "1073741824")];

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Tuning {
    /// HTTP/2's window for each stream. The connection's is four times that
    #[arg(long, value_parser = quantity::size)]
    window: Option<usize>,
    /// HTTP/2's largest frame
    #[arg(long, value_parser = quantity::size)]
    frame: Option<usize>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
}

#[derive(Debug, clap::Args)]
pub(crate) struct ClientArguments {
    #[command(flatten)]
    tuning: Tuning,
    #[arg(long, default_value = "32", value_parser = quantity::size)]
    size: usize,
    #[arg(long, default_value_t = 1)]
    in_flight: usize,
    #[arg(long, value_parser = quantity::size)]
    bulk: Option<usize>,
    #[arg(long, value_parser = quantity::duration)]
    duration: Duration,
    #[arg(long)]
    handler_awaits: bool,
}

impl Tuning {
    fn runtime(self) -> std::io::Result<Runtime> {
        match self.threads {
            1 => Builder::new_current_thread().enable_all().build(),
            threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
        }
    }

    /// The stream's window, the connection's, and the frame size.
    fn http2(self) -> [Option<u32>; 3] {
        [self.window, self.window.map(|window| 4 * window), self.frame]
            .map(|bytes| Some(bytes? as u32))
    }
}

pub(crate) fn serve(tuning: Tuning) -> anyhow::Result<()> {
    exit_with_parent();
    tuning.runtime()?.block_on(async {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
        println!("listening on {}", incoming.local_addr()?);
        let [stream, connection, frame] = tuning.http2();
        let mut server = Server::builder()
            .initial_stream_window_size(stream)
            .initial_connection_window_size(connection)
            .max_frame_size(frame);
        Ok(server.add_service(TonicServer::new(Echo)).serve_with_incoming(incoming).await?)
    })
}

#[derive(Clone)]
struct Stock(TonicClient<Channel>, bool);

impl Caller for Stock {
    async fn echo(&mut self, data: Bytes) -> Result<Bytes, Status> {
        let reply = match self {
            Self(client, false) => client.echo(Payload { data }).await,
            Self(client, true) => client.echo_later(Payload { data }).await,
        };
        Ok(reply?.into_inner().data)
    }
}

pub(crate) fn call(arguments: ClientArguments) -> anyhow::Result<()> {
    let ClientArguments { tuning, size, in_flight, bulk, duration, handler_awaits } = arguments;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["tonic-server", &format!("--threads={}", tuning.threads)]);
    command.args(tuning.window.map(|bytes| format!("--window={bytes}")));
    command.args(tuning.frame.map(|bytes| format!("--frame={bytes}")));
    let server = ServerProcess::start(command, tuning.threads == 1)?;
    tuning.runtime()?.block_on(async {
        let [stream, connection, frame] = tuning.http2();
        let endpoint = Channel::from_shared(format!("http://{}", server.address))?
            .tcp_nodelay(true)
            .initial_stream_window_size(stream)
            .initial_connection_window_size(connection)
            .max_frame_size(frame);
        let mut client = TonicClient::new(endpoint.connect().await?);
        let callers = [Stock(client.clone(), handler_awaits)];
        let cpu_time = async || {
            let usage = client.get_usage(UsageRequest {}).await?.into_inner();
            Ok(Duration::from_nanos(usage.cpu_nanos) + process_cpu_time())
        };
        let figures = Load { size, in_flight, bulk, duration }.run(&callers, cpu_time).await;
        println!("{}", serde_json::to_string(&figures)?);
        Ok(())
    })
}
