//! Servers and channels on a multi-thread runtime use several cores, with no setting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tonic::Code;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, MethodStats, was_never_sent};
use weir_tests::Path;
use weir_tests::control::{Settings, THREADS};

use crate::support::*;

on_every_link![
    handlers_of_different_connections_run_on_every_thread_at_once,
    slow_handlers_of_one_connection_run_on_every_thread_at_once,
    a_quiet_channel_has_one_connection,
    limits_and_statistics_hold_over_all_workers,
    limits_and_statistics_hold_over_all_shards,
];

// With little `memlock`, an endpoint on RDMA may have only one worker.
on_host_links![a_busy_channel_opens_more_connections_and_closes_them_when_idle];

/// Has each client block a handler, and checks that all of them are running at the same moment.
async fn assert_run_at_once(server: &ServerProcess, clients: &[Client]) {
    // By the second round the server knows that the method is slow.
    for tag in ["first", "second"] {
        let calls = try_join_all(clients.iter().map(|client| client.unary(block(tag))));
        let (replies, ()) = tokio::join!(calls, async {
            server.until_tag(tag, |progress| progress.blocked == clients.len()).await;
            server.release(tag).await;
        });
        replies.unwrap().iter().for_each(|reply| assert_payload(&reply.get_ref().payload, 8));
    }
}

async fn handlers_of_different_connections_run_on_every_thread_at_once(link: LinkKind) {
    // Every server gets the same endpoints, since each takes some of the process's `memlock`.
    let endpoints = [(); THREADS].map(|()| small_endpoint());
    for service in Service::ALL {
        let (server, path) = ServerProcess::multi_thread(link, service).await;
        let mut clients = Vec::new();
        for endpoint in &endpoints {
            let builder = Channel::builder(server.addresses[path as usize]);
            let channel = connect(link, builder.endpoint(endpoint.clone())).await;
            clients.push(Client::new(Path::Native, channel));
        }
        assert_run_at_once(&server, &clients).await;
        assert_eq!(server.report().await.connections, THREADS as u64);
    }
}

async fn slow_handlers_of_one_connection_run_on_every_thread_at_once(link: LinkKind) {
    for service in Service::ALL {
        let (server, path) = ServerProcess::multi_thread(link, service).await;
        let client = Client::new(Path::Native, server.channel(path).await);
        assert_run_at_once(&server, &vec![client; THREADS]).await;
        assert_eq!(server.report().await.connections, 1);
    }
}

async fn a_quiet_channel_has_one_connection(link: LinkKind) {
    let calls = if is_rdma(link) { 10 } else { 300 };
    let (server, path) = ServerProcess::multi_thread(link, Service::Native).await;
    on_runtime(multi_thread(), async move || {
        let channel = server.channel(path).await;
        for client in Client::all(&channel) {
            // One call at a time, but from whichever thread takes its task.
            for _ in 0..calls {
                tokio::spawn(client.unary(echo(8))).await.unwrap().unwrap();
                client.assert_echoes(8).await;
            }
        }
        assert_eq!((channel.stats().connections, server.report().await.connections), (1, 1));
    })
    .await;
}

async fn a_busy_channel_opens_more_connections_and_closes_them_when_idle(link: LinkKind) {
    let (server, path) = ServerProcess::multi_thread(link, Service::Native).await;
    on_runtime(multi_thread(), async move || {
        let endpoint = LocalEndpoint::builder().idle_timeout(Duration::from_millis(200));
        let builder = Channel::builder(server.addresses[path as usize]);
        let channel = connect(link, builder.endpoint(endpoint.build().unwrap())).await;
        let stop = Arc::new(AtomicBool::new(false));
        let tasks = (0..48).map(|task| {
            let (client, stop) = (Client::new(Path::ALL[task % 3], channel.clone()), stop.clone());
            tokio::spawn(async move {
                let mut calls = 0;
                while !stop.load(Ordering::Relaxed) {
                    client.assert_echoes(task).await;
                    calls += 1;
                }
                calls
            })
        });
        let tasks: Vec<_> = tasks.collect();
        let calls = || channel.stats().client.iter().map(MethodStats::calls).sum::<u64>();
        until(async || channel.stats().connections, |&connections| connections > 1).await;
        let so_far = calls();
        until(async || calls(), |&calls| calls > so_far + 2000).await;
        assert!(channel.stats().connections <= 4, "{}", channel.stats());
        stop.store(true, Ordering::Relaxed);

        let made: u64 = try_join_all(tasks).await.unwrap().into_iter().sum();
        until(async || channel.stats().connections, |&connections| connections == 0).await;
        let report = server.until(|report| report.connections == 0).await;
        assert_eq!(report.methods, [("/suite.Puppet/Unary".into(), made, 0)]);
        assert_eq!(calls(), made);
        Client::new(Path::Native, channel).assert_echoes(8).await;
    })
    .await;
}

async fn assert_limits_are_shared(link: LinkKind, settings: Settings) {
    const LIMIT: usize = 6;
    let (max_calls_in_progress, max_connections) = (Some(LIMIT), Some(3));
    let settings = Settings { max_calls_in_progress, max_connections, ..settings };
    let server = ServerProcess::with(link, settings).await;
    let mut clients = Vec::new();
    for _ in 0..3 {
        clients.push(server.separate_client(Path::Tonic).await);
    }
    let refused = Channel::builder(server.address()).link(link).connect().await.unwrap_err();
    assert_mentions(refused, &["max_connections (3)"]);

    // The limit is neither multiplied by the workers nor divided among them.
    for (tag, callers) in [("spread", &clients[..]), ("together", &clients[..1])] {
        let calls = callers.iter().cycle().take(LIMIT).map(|client| client.unary(wait(tag)));
        let calls: Vec<_> = calls.map(tokio::spawn).collect();
        server.until_tag(tag, |progress| progress.started == LIMIT).await;
        assert_eq!(server.report().await.live_calls, LIMIT as u64);
        for client in &clients {
            let status = failure(client.unary(echo(8)).await, Code::ResourceExhausted);
            assert_mentions(status.message(), &["max_calls_in_progress"]);
            assert!(was_never_sent(&status));
        }
        server.release(tag).await;
        join_all(calls).await.into_iter().for_each(|call| drop(call.unwrap().unwrap()));
        server.until(|report| report.live_calls == 0).await;
    }
    let report = server.report().await;
    assert_eq!(report.methods, [("/suite.Puppet/Unary".into(), 2 * LIMIT as u64, 0)]);
    assert_eq!((report.connections, report.shed_calls), (3, 6));
}

async fn limits_and_statistics_hold_over_all_workers(link: LinkKind) {
    assert_limits_are_shared(link, Settings { multi_thread: true, ..Settings::default() }).await;
}

async fn limits_and_statistics_hold_over_all_shards(link: LinkKind) {
    let settings = Settings { servers: 1, shards: Some(2), ..Settings::default() };
    assert_limits_are_shared(link, settings).await;
}
