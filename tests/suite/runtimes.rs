//! Kinds of runtime, and ways of waiting.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::Thread;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{FutureExt, stream};
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use tonic::Code;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server, Wait, was_never_sent};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    every_wait_mode_works_on_current_thread_runtimes,
    every_wait_mode_works_on_multi_thread_runtimes,
    many_threads_share_one_channel_and_each_call_gets_its_own_reply,
    runtimes_in_one_process_each_have_their_own_connection,
    a_channel_works_from_another_runtime_until_its_own_stops,
    a_runtime_that_has_been_paused_reconnects_unnoticed,
    no_wake_up_is_lost_when_no_timer_can_hide_it,
    a_hundred_idle_connections_take_under_one_percent_of_a_core,
];

once![
    a_lazy_channel_works_under_an_executor_that_has_no_timers,
    a_channel_that_has_never_had_a_runtime_says_so,
];

async fn in_every_wait_mode(link: LinkKind, is_multi_thread: bool) {
    for mode in [Wait::Adaptive, Wait::Spin, Wait::Event] {
        println!("{mode}");
        let (wait, multi_thread) = (Some(mode.to_string()), is_multi_thread);
        let settings = Settings { wait, multi_thread, ..Settings::default() };
        let server = ServerProcess::with(link, settings).await;
        let addresses = server.addresses.clone();
        let runtime =
            if multi_thread { self::multi_thread() } else { Builder::new_current_thread() };
        on_runtime(runtime, async move || {
            let mut tasks = Vec::new();
            for (address, path) in addresses.into_iter().zip(Path::ALL) {
                let channel = connect(link, Channel::builder(address).wait(mode)).await;
                // First alone and outside any task, which is when a caller polls the link itself.
                Client::new(path, channel.clone()).assert_echoes(8).await;
                tasks.extend(Client::all(&channel).map(|client| tokio::spawn(mixed_calls(client))));
            }
            join_all(tasks).await.into_iter().for_each(Result::unwrap);
        })
        .await;
        server.until(|report| report.connections == 0 && report.live_calls == 0).await;
    }
}

async fn mixed_calls(client: Client) {
    for size in [0, 100, 100 * KIB, 4 * KIB, 9] {
        client.assert_echoes(size).await;
    }
    let (sender, orders) = open_stream([echo(1), echo(20 * KIB), echo(2)]);
    let mut replies = client.exchange(orders).await.unwrap().into_inner();
    drop(sender);
    replies.assert_rest(&[1, 20 * KIB, 2]).await;

    // Timers must get their turn, however eagerly the endpoint polls.
    let waiting = tokio::time::timeout(Duration::from_millis(5), client.unary(wait("")));
    assert!(waiting.await.is_err());
}

async fn every_wait_mode_works_on_current_thread_runtimes(link: LinkKind) {
    in_every_wait_mode(link, false).await;
}

async fn every_wait_mode_works_on_multi_thread_runtimes(link: LinkKind) {
    in_every_wait_mode(link, true).await;
}

async fn many_threads_share_one_channel_and_each_call_gets_its_own_reply(link: LinkKind) {
    let rounds = if is_rdma(link) { 10 } else { 100 };
    let settings = Settings { multi_thread: true, ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    let address = server.address();
    on_runtime(multi_thread(), async move || {
        let channel = connect(link, Channel::builder(address)).await;
        let tasks = (0..24).map(|task| {
            let client = Client::new(Path::ALL[task % 3], channel.clone());
            tokio::spawn(async move {
                for round in 0..rounds {
                    client.assert_echoes(task * 100 + round).await;
                    failure(client.unary(fail(Code::NotFound, "")).await, Code::NotFound);
                    // Dropped as soon as it has started, or has been left for another to start.
                    assert!(client.unary(wait("")).now_or_never().is_none());
                }
            })
        });
        join_all(tasks).await.into_iter().for_each(Result::unwrap);
        let stats = until(async || channel.stats(), |stats| stats.live_calls == 0).await;
        assert!((1..=4).contains(&stats.connections), "{stats}");
        let calls = (stats.client[0].calls(), stats.client[0].errors());
        assert_eq!(calls, (72 * rounds as u64, 48 * rounds as u64));
    })
    .await;
    server.until(|report| report.live_calls == 0).await;
}

async fn runtimes_in_one_process_each_have_their_own_connection(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let address = server.address();
    let runtimes = [Builder::new_current_thread(), Builder::new_current_thread(), multi_thread()];
    let clients = runtimes.map(|runtime| {
        on_runtime(runtime, async move || {
            let channel = connect(link, Channel::builder(address)).await;
            Client::new(Path::Tonic, channel.clone()).unary(wait("all")).await.unwrap();
            assert_eq!(channel.stats().client[0].calls(), 1);
        })
    });
    tokio::join!(join_all(clients), async {
        server.until_tag("all", |progress| progress.started == 3).await;
        assert_eq!(server.report().await.connections, 3);
        server.release("all").await;
    });
    server.until(|report| report.connections == 0).await;
}

async fn a_channel_works_from_another_runtime_until_its_own_stops(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let address = server.address();
    let ((lend, lent), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
    let owner = tokio::spawn(on_runtime(Builder::new_current_thread(), async move || {
        lend.send(connect(link, Channel::builder(address)).await).unwrap();
        stopped.await.unwrap()
    }));
    let clients = Client::all(&lent.await.unwrap());
    join_all(clients.clone().map(mixed_calls)).await;

    let orphan = tokio::spawn(clients[0].unary(wait("orphan")));
    server.until_tag("orphan", |progress| progress.started == 1).await;
    stop.send(()).unwrap();
    owner.await.unwrap();
    failure(orphan.await.unwrap(), Code::Unavailable);
    let status = failure(clients[1].unary(echo(8)).await, Code::Unavailable);
    assert_mentions(status.message(), &["runtime", "shut down"]);
    assert!(was_never_sent(&status));
    server.until(|report| report.connections == 0).await;
}

/// Runs a future on a thread that tokio knows nothing of, as `futures::executor::block_on` does.
async fn outside_tokio<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (sender, outcome) = oneshot::channel();
    std::thread::spawn(move || {
        let (waker, mut work) = (Arc::new(Unpark(std::thread::current())).into(), pin!(work));
        loop {
            match work.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(outcome) => return drop(sender.send(outcome)),
                Poll::Pending => std::thread::park(),
            }
        }
    });
    outcome.await.expect("the other thread panicked")
}

async fn a_lazy_channel_works_under_an_executor_that_has_no_timers() {
    const BRIEF: Duration = Duration::from_millis(30);
    let (server, nobody) = (ServerProcess::start(LinkKind::Auto).await, ReservedPort::new());
    let builder = Channel::builder(server.address()).timeout(AN_HOUR).connect_timeout(AN_HOUR);
    let builder = builder.idempotent(["/suite.Puppet/*"]).max_retries(1).hedge_after(BRIEF);
    let unreachable = Channel::builder(nobody.address()).wait_for_ready(true).timeout(BRIEF);
    for path in Path::ALL {
        let balanced = Channel::balance_list([builder.clone()]);
        for channel in [builder.connect_lazy(), balanced, builder.balance_dns(AN_HOUR)] {
            let client = Client::new(path, channel);
            outside_tokio(async move {
                client.upload(stream::iter([echo(8), echo(9)])).await.unwrap();
                failure(client.unary(fail(Code::Unavailable, "")).await, Code::Unavailable);
            })
            .await;
        }
        let call = Client::new(path, unreachable.connect_lazy()).unary(echo(8));
        failure(outside_tokio(call).await, Code::DeadlineExceeded);
    }
    let hedged = Client::new(Path::Tonic, builder.connect_lazy()).unary(wait("twice"));
    let (outcome, ()) = tokio::join!(outside_tokio(hedged), async {
        server.until_tag("twice", |progress| progress.started == 2).await;
        server.release("twice").await;
    });
    outcome.unwrap();
}

async fn a_channel_that_has_never_had_a_runtime_says_so() {
    outside_tokio(async {
        let builder = Channel::builder("127.0.0.1:1").timeout(AN_HOUR).connect_timeout(AN_HOUR);
        assert_mentions(builder.connect().await.unwrap_err(), &["tokio runtime"]);
        let balanced = Channel::balance_list([builder.clone()]);
        for channel in [builder.connect_lazy(), balanced, builder.balance_dns(AN_HOUR)] {
            let outcome = Client::new(Path::Tonic, channel).unary(echo(8)).await;
            assert_mentions(failure(outcome, Code::FailedPrecondition), &["tokio runtime"]);
        }
    })
    .await;
}

/// As a blocking client's runtime is between its calls to `block_on`.
async fn a_runtime_that_has_been_paused_reconnects_unnoticed(link: LinkKind) {
    let port = ReservedPort::new();
    let server = ServerProcess::with(link, port.settings()).await;
    let address = server.address();
    let ((pause, paused), (resume, resumed)) = (oneshot::channel(), std::sync::mpsc::channel());
    let client = tokio::spawn(on_runtime(Builder::new_current_thread(), async move || {
        let client = Client::new(Path::Native, connect(link, Channel::builder(address)).await);
        client.assert_echoes(8).await;
        pause.send(()).unwrap();
        // An endpoint takes itself to have been paused after a little more than a second.
        std::thread::sleep(Duration::from_millis(1300));
        let () = resumed.recv().unwrap();
        client.assert_echoes(8).await;
    }));
    paused.await.unwrap();
    server.kill().await;
    let _restarted = ServerProcess::with(link, port.settings()).await;
    resume.send(()).unwrap();
    client.await.unwrap();
}

async fn no_wake_up_is_lost_when_no_timer_can_hide_it(link: LinkKind) {
    for mode in [Wait::Event, Wait::Adaptive] {
        let ((tell, told), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let server = without_timers(async move || {
            // Keepalive's thread would make up for a lost wake-up too.
            let server = Server::builder()
                .wait(mode)
                .keep_alive_interval(None)
                .add_native_service(Puppet::default().native());
            let server = server.bind(ANY_PORT).await.unwrap();
            tell.send(server.local_addr()).unwrap();
            tokio::spawn(server.serve());
            stopped.await.unwrap()
        });
        let client = without_timers(async move || {
            let channel =
                Channel::builder(told.await.unwrap()).wait(mode).keep_alive_interval(None);
            let channel = connect(link, channel).await;
            ping_at_random_moments(Client::new(Path::Native, channel)).await;
            stop.send(()).unwrap();
        });
        tokio::join!(server, client);
    }
}

/// The pauses straddle the time for which the other end polls before it sleeps.
async fn ping_at_random_moments(client: Client) {
    let mut rng = fastrand::Rng::with_seed(1);
    let (sender, orders) = open_stream([]);
    let mut replies = client.exchange(orders).await.unwrap().into_inner();
    for _ in 0..1000 {
        let resume = Instant::now() + Duration::from_micros(rng.u64(..250));
        while Instant::now() < resume {}
        let burst = rng.usize(1..4);
        let size = |_| if rng.u8(..10) == 0 { 6 * KIB } else { rng.usize(..100) };
        let sizes: Vec<_> = (0..burst).map(size).collect();
        sizes.iter().for_each(|&size| sender.unbounded_send(echo(size)).unwrap());
        for size in sizes {
            replies.assert_next(size).await;
        }
    }
}

async fn a_hundred_idle_connections_take_under_one_percent_of_a_core(link: LinkKind) {
    let server = ServerProcess::with(link, Settings { servers: 100, ..Settings::default() }).await;
    let clients = server.clients_from(&LocalEndpoint::builder().build().unwrap()).await;
    join_all(clients.iter().map(|client| client.assert_echoes(8))).await;
    let share_of_a_core = async || {
        let (before, started) = (server.report().await, Instant::now());
        tokio::time::sleep(Duration::from_secs(2)).await;
        let (elapsed, after) = (started.elapsed(), server.report().await);
        assert_eq!(after.connections, 100);
        (after.processor_time - before.processor_time).div_duration_f64(elapsed)
    };
    until(share_of_a_core, |&share| share < 0.01).await;
}
