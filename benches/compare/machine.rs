//! Two CPUs, and processes on them.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, bail, ensure};

use crate::bench::process::{pin, two_cpus};

/// How long a server may take to listen, and a client to end once its time is up.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// The two that `weir bench` picks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cpus {
    pub(crate) client: usize,
    pub(crate) server: usize,
}

impl Cpus {
    pub(crate) fn pick() -> anyhow::Result<Self> {
        let [client, server] = two_cpus().context("the comparison needs two CPUs")?;
        Ok(Self { client, server })
    }

    /// The time in which a cache line goes from one CPU to the other and back. On a virtual machine
    /// nothing else shows whether they are threads of one core just now.
    pub(crate) fn cache_line_ns(self) -> f64 {
        const BATCHES: u64 = 9;
        const TRIPS: u64 = 2000;
        #[repr(align(128))]
        struct Line(AtomicU64);

        let line = Line(AtomicU64::new(0));
        // With no `spin_loop`, whose pause can be as long as the trip.
        let pass = |turn| {
            while line.0.load(Ordering::Acquire) != turn {}
            line.0.store(turn + 1, Ordering::Release);
        };
        let time_batch = |batch| {
            let start = Instant::now();
            (batch * TRIPS..(batch + 1) * TRIPS).for_each(|trip| pass(2 * trip));
            start.elapsed()
        };
        let mut times: Vec<_> = thread::scope(|scope| {
            scope.spawn(|| {
                pin(self.server);
                (0..BATCHES * TRIPS).for_each(|trip| pass(2 * trip + 1));
            });
            on_cpu(Some(self.client), || (0..BATCHES).map(time_batch).collect())
        });
        times.sort();
        times[times.len() / 2].as_nanos() as f64 / TRIPS as f64
    }
}

/// Runs `work` on a thread of its own, so that this one stays free to use any CPU.
fn on_cpu<T: Send>(cpu: Option<usize>, work: impl FnOnce() -> T + Send) -> T {
    let pinned = || {
        assert!(cpu.is_none_or(pin), "cannot pin a thread to CPU {cpu:?}");
        work()
    };
    thread::scope(|scope| scope.spawn(pinned).join().expect("the work does not panic"))
}

/// Dropping it ends the process.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A child inherits its CPU.
fn spawn(command: &mut Command, cpu: Option<usize>) -> anyhow::Result<Process> {
    let child = on_cpu(cpu, || command.spawn());
    child.map(Process).with_context(|| format!("cannot start {}", command.get_program().display()))
}

/// Runs a client to its end, and returns what it printed. `on_line` is called as each line comes.
pub(crate) fn output(
    command: &mut Command,
    cpu: Option<usize>,
    time_limit: Duration,
    mut on_line: impl FnMut(),
) -> anyhow::Result<String> {
    let complaints = tempfile::NamedTempFile::new()?;
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(complaints.reopen()?);
    let (mut client, deadline) = (spawn(command, cpu)?, Instant::now() + time_limit);
    let (pipe, (sender, lines)) = (client.0.stdout.take().context("no pipe")?, mpsc::channel());
    thread::spawn(move || BufReader::new(pipe).lines().try_for_each(|line| sender.send(line).ok()));
    let mut printed = String::new();
    loop {
        match lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => printed.extend([&line?, "\n"]),
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => bail!("it was still running after {time_limit:?}"),
        }
        on_line();
    }
    let (status, complaint) = (client.0.wait()?, fs::read_to_string(complaints)?);
    let cause = if complaint.trim().is_empty() { &printed } else { &complaint };
    ensure!(status.success(), "{status}: {}", cause.trim());
    Ok(printed)
}

/// Dropping it ends the process.
pub(crate) struct Server {
    process: Process,
    pub(crate) port: u16,
}

impl Server {
    /// Starts the command that `command` makes for a free port, and waits until it listens there.
    pub(crate) fn start(
        cpu: Option<usize>,
        command: impl FnOnce(u16) -> Command,
    ) -> anyhow::Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let process = spawn(command(port).stdin(Stdio::piped()).stdout(Stdio::null()), cpu)?;
        let (mut server, start) = (Self { process, port }, Instant::now());
        while !server.listens() {
            if let Some(status) = server.process.0.try_wait()? {
                bail!("its server did not start: {status}");
            }
            ensure!(start.elapsed() < PATIENCE, "its server did not listen within {PATIENCE:?}");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    pub(crate) fn address(&self) -> String {
        format!("{}:{}", Ipv4Addr::LOCALHOST, self.port)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// Connecting would not tell whose the port is, and some servers take only one connection.
    fn listens(&self) -> bool {
        const LISTENING: &str = "0A";
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid())).into_iter().flatten();
        let open: Vec<_> =
            descriptors.filter_map(|it| fs::read_link(it.ok()?.path()).ok()).collect();
        let port = format!(":{:04X}", self.port);
        let is_its_listener = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, _, LISTENING, _, _, _, _, _, inode, ..] => {
                local.ends_with(&port) && open.contains(&format!("socket:[{inode}]").into())
            }
            _ => false,
        };
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string);
        tables.collect::<String>().lines().any(is_its_listener)
    }
}

/// The processor time of a process's threads so far, in user and kernel mode.
pub(crate) fn cpu_time(pid: u32) -> anyhow::Result<Duration> {
    let mut nanos = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        // A thread may just have ended.
        let counts = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        nanos += counts.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0);
    }
    ensure!(nanos > 0, "/proc/{pid}/task gives no processor time");
    Ok(Duration::from_nanos(nanos))
}

/// The sum of the Soft-RoCE device's receiver-not-ready counters.
pub(crate) fn rnr_events() -> anyhow::Result<u64> {
    let mut sum = 0;
    for counter in fs::read_dir("/sys/class/infiniband/rxe0/ports/1/hw_counters")? {
        let counter = counter?;
        if counter.file_name().to_string_lossy().contains("rnr") {
            sum += fs::read_to_string(counter.path())?.trim().parse::<u64>()?;
        }
    }
    Ok(sum)
}
