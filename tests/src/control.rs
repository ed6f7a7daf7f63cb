//! How a test starts and observes a server process: lines of JSON on a socket, so that nothing it
//! learns has passed through the code under test.
//!
//! The test sends [`Settings`] and is told the ports. Then each [`Command`] has one answer. The
//! process exits when the socket closes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The threads of a multi-thread runtime in the suite.
pub const THREADS: usize = 3;

/// What to serve. Fields that are named after a builder's method are passed to it if they are set.
#[allow(missing_docs)]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub ip: IpAddr,
    /// The port of the first server, or 0 for any.
    pub port: u16,
    /// How many servers share the endpoint. They take the [paths](crate::Path::ALL) in turn.
    pub servers: usize,
    /// Whether the runtime has [`THREADS`] threads, or one.
    pub multi_thread: bool,
    /// Applies to the puppet behind the native stubs.
    pub spawn_always: bool,
    /// Whether the log has spans and debug events.
    pub verbose: bool,
    pub accept_grpc: bool,
    pub max_decoding_message_size: usize,
    pub link: Option<String>,
    pub shards: Option<usize>,
    pub tls: Option<crate::pki::ServerTls>,
    pub timeout: Option<Duration>,
    pub shutdown_timeout: Option<Duration>,
    /// The interval and the timeout.
    pub keep_alive: Option<(Duration, Duration)>,
    pub wait: Option<String>,
    pub congestion: Option<String>,
    pub max_concurrent_calls: Option<u16>,
    pub max_calls_in_progress: Option<usize>,
    pub max_connections: Option<usize>,
    pub max_handshakes: Option<usize>,
    pub reassembly_bytes: Option<usize>,
    pub pinned_bytes: Option<u64>,
    pub multiplexer: Option<PathBuf>,
    /// The process is that multiplexer, on `link`.
    pub is_multiplexer: bool,
    pub pin_at_start: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            ip: Ipv4Addr::LOCALHOST.into(),
            port: 0,
            servers: crate::Path::ALL.len(),
            multi_thread: false,
            spawn_always: false,
            verbose: false,
            accept_grpc: true,
            max_decoding_message_size: 4 << 20,
            link: None,
            shards: None,
            tls: None,
            timeout: None,
            shutdown_timeout: None,
            keep_alive: None,
            wait: None,
            congestion: None,
            max_concurrent_calls: None,
            max_calls_in_progress: None,
            max_connections: None,
            max_handshakes: None,
            reassembly_bytes: None,
            pinned_bytes: None,
            multiplexer: None,
            is_multiplexer: false,
            pin_at_start: false,
        }
    }
}

/// What a test can ask of a running server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Answered with a [`Report`].
    Report,
    /// Answered with the tag's [`Progress`](crate::Progress).
    Progress(String),
    /// Answered with all that has been logged.
    Log,
    /// Lets the handlers that wait under this tag go on.
    Release(String),
    /// Makes the process keep calling each of these servers over `link`, with that pause between calls.
    KeepCalling(Vec<(SocketAddr, Duration)>),
    /// Answered with a [`Tally`] for each of those, since the last time.
    Tally,
    /// Answered with the [`Holdings`] of its multiplexer.
    Holdings,
    /// Answered with what `rdma resource show qp` prints on its host.
    ListQueuePairs,
    /// Gives every server the signal to shut down.
    ShutDown,
    /// Has the process call a server over a link, and send and fetch messages of a size for ever
    /// under a tag.
    Call(SocketAddr, String, String, usize),
    /// Holds a thread of the runtime for this long. Answered once that has begun.
    Block(Duration),
    /// Sends the process `SIGSTOP`. The next line, whatever it says, has it go on.
    Freeze,
    /// Sends the process `SIGKILL`, and so has no answer.
    Kill,
}

/// The state of the process. Most of it is from its endpoint's [`Stats`](weir_rpc::Stats).
#[allow(missing_docs)]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub connections: u64,
    pub live_calls: u64,
    pub queue_pairs: u64,
    pub pinned_bytes: u64,
    pub buffered_bytes: u64,
    pub lent_slots: u64,
    pub open_loans: u64,
    pub shed_calls: u64,
    pub packets_sent: u64,
    /// Each method's path, calls and errors.
    pub methods: Vec<(String, u64, u64)>,
    /// Servers that have not returned from serving.
    pub serving: usize,
    pub processor_time: Duration,
    /// All that the process has allocated and not freed, but for its log.
    pub heap_bytes: usize,
}

/// How the calls to one server have ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// With their own payload.
    pub right: u64,
    /// `Unavailable`, after they may have reached the server.
    pub may_have_run: u64,
    /// In any way other than those and a call that was never sent.
    pub wrong: Vec<String>,
}

/// From [`MultiplexerStats`](weir_rpc::MultiplexerStats).
#[allow(missing_docs)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdings {
    pub endpoints: u64,
    pub ports: usize,
    pub sessions: u64,
    pub buffered_bytes: u64,
}
