//! Runs each test on each link, and gives it servers, clients and ways to wait.

mod client;
mod cluster;
mod orders;
mod relay;
mod runtimes;
mod server;
#[cfg(feature = "stock-tonic")]
pub(crate) mod stock;
pub(crate) mod wire;

use std::fmt::Debug;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};
use weir_rpc::{Channel, ChannelBuilder, LinkKind};

pub(crate) use self::client::{Client, ECHO, Replies};
pub(crate) use self::cluster::Cluster;
pub(crate) use self::orders::*;
pub(crate) use self::relay::{Relay, Weather};
pub(crate) use self::runtimes::{Caller, multi_thread, without_timers};
pub(crate) use self::server::{
    Bystander, ReservedPort, ServerProcess, Service, serve_here, small_endpoint,
};

/// How long anything may take that is bound to happen.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// A timeout that is meant never to pass.
pub(crate) const AN_HOUR: Duration = Duration::from_secs(3600);
pub(crate) const ANY_PORT: &str = "127.0.0.1:0";
pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// Makes the tests `shm::name`, `tcp::name` and `rdma::name` of each `async fn name(LinkKind)`.
macro_rules! on_every_link {
    ($($test:ident),+ $(,)?) => {
        on_every_link!(@ shm, weir_rpc::LinkKind::Shm, cfg(test), $($test)+);
        on_every_link!(@ tcp, weir_rpc::LinkKind::Tcp, cfg(test), $($test)+);
        on_every_link!(
            @ rdma, weir_rpc::LinkKind::Rdma,
            ignore = "needs an RDMA device: see scripts/softroce", $($test)+
        );
        // Only the package in `crates/weir-async-rdma/suite` has this feature.
        #[cfg(feature = "async-rdma")]
        on_every_link!(
            @ async_rdma, $crate::support::async_rdma(),
            ignore = "needs an RDMA device: see crates/weir-async-rdma/test", $($test)+
        );
    };
    (@ $module:ident, $link:expr, $condition:meta, $($test:ident)+) => {
        mod $module {
            $(#[test]
            #[$condition]
            fn $test() {
                let link = $link;
                $crate::support::run(link, super::$test(link));
            })+
        }
    };
}

/// Makes the test `shm_and_tcp::name`, which runs on both at once, of a test that mostly waits.
macro_rules! on_host_links {
    ($($test:ident),+ $(,)?) => {
        mod shm_and_tcp {
            $(#[test]
            fn $test() {
                std::thread::scope(|scope| {
                    for link in [weir_rpc::LinkKind::Shm, weir_rpc::LinkKind::Tcp] {
                        let test = move || $crate::support::run(link, super::$test(link));
                        let thread = std::thread::Builder::new().name(link.to_string());
                        thread.spawn_scoped(scope, test).unwrap();
                    }
                });
            })+
        }
    };
}

/// Makes the test `once::name` of each `async fn name()`, which does not depend on the link.
macro_rules! once {
    ($($test:ident),+ $(,)?) => {
        mod once {
            $(#[test]
            fn $test() {
                $crate::support::run(weir_rpc::LinkKind::Auto, super::$test());
            })+
        }
    };
}

/// Makes the test `paused::name` of each `async fn name()`, on a paused clock with no reactor.
macro_rules! paused {
    ($($test:ident),+ $(,)?) => {
        mod paused {
            $(#[test]
            fn $test() {
                let mut runtime = tokio::runtime::Builder::new_current_thread();
                let runtime = runtime.enable_time().start_paused(true).build().unwrap();
                let test = async { tokio::time::timeout(super::AN_HOUR, super::$test()).await };
                runtime.block_on(test).expect("the test hung");
            })+
        }
    };
}

#[cfg(feature = "async-rdma")]
pub(crate) fn async_rdma() -> LinkKind {
    static LINK: std::sync::OnceLock<LinkKind> = std::sync::OnceLock::new();
    *LINK.get_or_init(|| weir_async_rdma::register(|builder| builder).unwrap())
}

/// Whether a link needs an RDMA device, and so is slow where that is emulated.
pub(crate) fn is_rdma(link: LinkKind) -> bool {
    matches!(link, LinkKind::Rdma | LinkKind::Custom("async-rdma"))
}

/// Runs a test on a current-thread runtime of its own, and fails it if it hangs.
pub(crate) fn run(link: LinkKind, test: impl Future<Output = ()>) {
    /// Tests on RDMA take turns, because they share the process's `memlock` limit.
    static MEMLOCK: Mutex<()> = Mutex::new(());
    let _turn = is_rdma(link).then(|| MEMLOCK.lock().unwrap_or_else(PoisonError::into_inner));
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { timeout(4 * PATIENCE, Box::pin(test)).await.expect("the test hung") });
}

/// Runs `work` on another thread, in a runtime that has shut down by the time this returns.
pub(crate) async fn on_runtime<T: Send + 'static>(
    mut runtime: Builder,
    work: impl AsyncFnOnce() -> T + Send + 'static,
) -> T {
    let (sender, outcome) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let outcome = runtime.enable_all().build().unwrap().block_on(work());
        let _ = sender.send(outcome);
    });
    outcome.await.expect("the other thread panicked")
}

/// Reads a value until it is as wanted, and returns it.
pub(crate) async fn until<T: Debug>(read: impl AsyncFn() -> T, holds: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    loop {
        let value = read().await;
        if holds(&value) {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting at {value:#?}");
        sleep(Duration::from_millis(2) + started.elapsed() / 8).await;
    }
}

/// Awaits something that is bound to happen, and fails with `complaint` if it hangs.
pub(crate) async fn or_fail<T>(complaint: &str, work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("{complaint}"))
}

/// Connects over `link`, and checks that this is what the channel took.
pub(crate) async fn connect(link: LinkKind, builder: ChannelBuilder) -> Channel {
    let channel = builder.link(link).connect().await.unwrap();
    assert_eq!(channel.link().kind(), Some(link));
    channel
}

/// The status of a call that must have failed with `code`.
#[track_caller]
pub(crate) fn failure<T>(outcome: Result<T, Status>, code: Code) -> Status {
    let Err(status) = outcome else { panic!("the call succeeded, and should be {code:?}") };
    assert_eq!(status.code(), code, "{status:?}");
    status
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

/// Unlike `assert_eq`, this does not print megabytes.
#[track_caller]
pub(crate) fn assert_payload(bytes: &[u8], size: usize) {
    assert_eq!(bytes.len(), size);
    assert!(bytes == weir_tests::payload(size), "a payload of {size} bytes is corrupt");
}
