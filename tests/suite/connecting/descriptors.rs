//! A process that runs out of file descriptors, and then has some again.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weir_rpc::{Channel, LinkKind, Server};
use weir_tests::{Path, Puppet};

use crate::support::*;

once![a_shortage_is_named_once_and_not_remembered];

const LIMIT: u64 = 200;
const SHORTAGE: [&str; 2] = ["out of file descriptors at its limit of 200", "ulimit -n"];

/// Whether this process runs only the current test. If not, it has the test pass in one that does.
pub(crate) fn is_alone() -> bool {
    const MARK: &str = "WEIR_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        setrlimit(Resource::Nofile, Rlimit { current: Some(LIMIT), ..getrlimit(Resource::Nofile) })
            .unwrap();
        return true;
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--exact", &name, "--include-ignored"]).env(MARK, "").output();
    assert_mentions(String::from_utf8_lossy(&output.unwrap().stdout), &["ok. 1 passed"]);
    false
}

/// Takes all descriptors but `spare`, until the result is dropped.
pub(crate) fn leave_only(spare: usize) -> Vec<File> {
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    taken.truncate(taken.len() - spare);
    taken
}

async fn a_shortage_is_named_once_and_not_remembered() {
    if !is_alone() {
        return;
    }
    let log = Arc::new(tempfile::tempfile().unwrap());
    tracing_subscriber::fmt().with_writer(log.clone()).init();
    let server =
        Server::builder().add_service(Puppet::default().tonic()).bind(ANY_PORT).await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());

    let taken = leave_only(0);
    for host in ["127.0.0.1", "localhost"] {
        let builder = Channel::builder(format!("{host}:{}", address.port()));
        assert_mentions(builder.connect().await.unwrap_err(), &SHORTAGE);
    }
    assert_mentions(Server::builder().bind(ANY_PORT).await.unwrap_err(), &SHORTAGE);
    drop(taken);

    // The client's socket takes the last one, so the server fails to accept it again and again.
    let taken = leave_only(1);
    let rdma = Channel::builder(address).link(LinkKind::Rdma);
    let _ = rdma.clone().connect_timeout(Duration::from_millis(50)).connect().await;
    let waiting = tokio::net::TcpStream::connect(address).await.unwrap();
    tokio::time::sleep(Duration::from_millis(200)).await;
    drop((taken, waiting));

    let error = rdma.connect().await.err().map(|error| error.to_string()).unwrap_or_default();
    assert!(!error.contains("open files") && !error.contains("descriptors"), "{error}");
    Client::new(Path::Tonic, connect(LinkKind::Shm, Channel::builder(address)).await)
        .assert_echoes(8)
        .await;
    let mut text = String::new();
    (&*log).rewind().and_then(|()| (&*log).read_to_string(&mut text)).unwrap();
    let lines: Vec<_> = text.lines().filter(|line| line.contains("cannot accept")).collect();
    assert_eq!(lines.len(), 1, "{text}");
    assert_mentions(lines[0], &SHORTAGE);
}
