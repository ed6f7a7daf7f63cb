//! Callers that leave.

use std::cell::Cell;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use futures::{StreamExt, stream};
use tokio::task::yield_now;
use tonic::Code;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server, was_never_sent};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet, UPLOAD_TAG};

use crate::support::*;

on_every_link![
    dropping_a_call_drops_its_handler,
    dropping_a_reply_stream_drops_a_handler_that_is_writing,
    an_upload_outlasts_its_reply_stream_for_as_long_as_it_is_read,
    a_handler_gets_to_the_end_of_an_upload_that_has_outlasted_its_reply_stream,
    an_abandoned_upload_ends_in_an_error,
    an_upload_whose_client_vanishes_ends_in_an_error,
    everything_comes_back_after_cancellations_at_random_stages,
    a_reply_a_cancellation_and_a_disconnection_race_to_one_outcome,
];

async fn yield_times(times: usize) {
    for _ in 0..times {
        yield_now().await;
    }
}

async fn dropping_a_call_drops_its_handler(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let call = tokio::spawn(client.unary(wait(&client.name)));
        server.until_tag(&client.name, |progress| progress.started == 1).await;
        call.abort();
        server.until_tag(&client.name, |progress| progress.dropped == 1).await;
    }
    server.until_no_calls_are_left().await;
}

async fn dropping_a_reply_stream_drops_a_handler_that_is_writing(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        for size in [100, 50 * KIB] {
            let call = client.download(endless(&client.name, size));
            call.await.unwrap().into_inner().assert_next(size).await;
        }
        server.until_tag(&client.name, |progress| progress.dropped == 2).await;
    }
    server.until_no_calls_are_left().await;
}

async fn an_upload_outlasts_its_reply_stream_for_as_long_as_it_is_read(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let (sender, orders) = open_stream([echo(8)]);
        client.exchange(orders).await.unwrap().into_inner().assert_next(8).await;
        // The handler reads as its replies are taken, and these are far more than a window.
        let (tag, sizes) = (&client.name, [8, 100 * KIB, 3 * KIB].repeat(20));
        sizes.iter().for_each(|&size| sender.unbounded_send(tagged(tag, echo(size))).unwrap());
        server.until_tag(tag, |progress| progress.replies == sizes.len()).await;
        sender.unbounded_send(fail(Code::NotFound, "no more")).unwrap();
        until(async || sender.is_closed(), |&is_closed| is_closed).await;
    }
    server.until_no_calls_are_left().await;
}

/// The last messages come as one batch, which the handler has taken long before it has used them.
async fn a_handler_gets_to_the_end_of_an_upload_that_has_outlasted_its_reply_stream(
    link: LinkKind,
) {
    let server = ServerProcess::start(link).await;
    let upload = async |client: Client| {
        let (sender, orders) = open_stream([echo(8)]);
        client.exchange(orders).await.unwrap().into_inner().assert_next(8).await;
        let (tag, gate) = (&client.name, format!("gate of {}", client.name));
        sender.unbounded_send(wait(&gate)).unwrap();
        (0..300).for_each(|_| sender.unbounded_send(tagged(tag, echo(8))).unwrap());
        drop(sender);
        server.until_tag(&gate, |progress| progress.started == 1).await;
        tokio::time::sleep(Duration::from_millis(1500)).await;
        server.release(&gate).await;
        server.until_tag(tag, |progress| progress.replies == 300).await;
    };
    join_all(server.clients().await.map(upload)).await;
    server.until_no_calls_are_left().await;
}

async fn an_abandoned_upload_ends_in_an_error(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let tag = &client.name;
        // Before any message, between two, and in the middle of one.
        let small = || tagged(tag, echo(8));
        let beginnings = [vec![], vec![small()], vec![small(), echo(3 * MIB)]];
        for (earlier, first) in beginnings.into_iter().enumerate() {
            let (_sender, orders) = open_stream(first);
            let call = tokio::spawn(client.upload(with_metadata(orders, &[(UPLOAD_TAG, tag)])));
            server.until_tag(tag, |it| it.uploads > earlier && it.started == earlier).await;
            call.abort();
            let ended = server.until_tag(tag, |it| it.whole_uploads + it.broken_uploads > earlier);
            assert_eq!(ended.await.whole_uploads, 0);
        }
        client.upload(with_metadata(stream::iter([echo(8)]), &[(UPLOAD_TAG, tag)])).await.unwrap();
        assert_eq!(server.progress(tag).await.whole_uploads, 1);
    }
    server.until_no_calls_are_left().await;
}

async fn an_upload_whose_client_vanishes_ends_in_an_error(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let (addresses, (vanish, signal)) = (server.addresses.clone(), tokio::sync::oneshot::channel());
    let client = on_runtime(tokio::runtime::Builder::new_current_thread(), async move || {
        for address in addresses {
            let client = Client::new(Path::Tonic, connect(link, Channel::builder(address)).await);
            let orders = stream::iter([echo(8)]).chain(stream::pending());
            let mut call = client.upload(with_metadata(orders, &[(UPLOAD_TAG, "cut")]));
            assert!(futures::future::poll_immediate(&mut call).await.is_none());
            // So that it is not cancelled first.
            std::mem::forget(call);
        }
        signal.await.unwrap()
    });
    tokio::join!(client, async {
        server.until_tag("cut", |progress| progress.uploads == 3).await;
        vanish.send(()).unwrap();
    });
    server.until_tag("cut", |progress| progress.broken_uploads == 3).await;
    server.until(|report| report.connections == 0 && report.live_calls == 0).await;
}

/// Starts a call and leaves it somewhere along the way. Returns false if it ended first.
async fn cancel_one(client: &Client, rng: &mut Rng) -> bool {
    let size = if rng.u8(..100) == 0 { rng.usize(5 * KIB..300 * KIB) } else { rng.usize(..200) };
    let (shape, patience) = (rng.u8(..20), rng.usize(..4));
    if shape == 0 {
        // However slow the server is, these get as far as their reply.
        let mut replies = client.download(fetch(&[8, size, size])).await.unwrap().into_inner();
        replies.assert_next(8).await;
        return true;
    }
    let call = async {
        match shape {
            1..4 => drop(client.upload(stream::iter([echo(size), wait("")])).await.unwrap()),
            4..8 => drop(client.unary(wait("")).await.unwrap()),
            8..14 => drop(client.unary(fetch(&[size])).await.unwrap()),
            _ => client.assert_echoes(size).await,
        }
    };
    tokio::select! {
        biased;
        () = call => false,
        () = yield_times(patience) => true,
    }
}

async fn everything_comes_back_after_cancellations_at_random_stages(link: LinkKind) {
    const SLOTS: u16 = 48;
    let settings = Settings { max_concurrent_calls: Some(SLOTS), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    let clients: Vec<_> = server.clients().await.collect();
    let channel = server.channel(Path::Tonic).await;
    let (lent_here, lent_there) = (channel.stats().lent_slots, server.report().await.lent_slots);

    // Without a NIC, RDMA is tested on an emulated processor.
    let left = Cell::new(if is_rdma(link) { 10_000 } else { 100_000 });
    let cancel_many = async |seed| {
        let mut rng = Rng::with_seed(seed);
        while left.get() > 0 {
            let was_cancelled = cancel_one(&clients[rng.usize(..clients.len())], &mut rng).await;
            left.set(left.get() - i32::from(was_cancelled));
        }
    };
    join_all((0..128).map(cancel_many)).await;

    server.until_no_calls_are_left().await;
    server.until(|report| report.lent_slots <= lent_there).await;
    until(async || channel.stats().lent_slots, |&lent| lent <= lent_here).await;
    for client in clients.iter().step_by(Path::ALL.len()) {
        let every_slot = join_all((0..SLOTS).map(|_| client.download(wait("")))).await;
        assert!(every_slot.into_iter().all(|call| call.is_ok()));
        client.assert_echoes(MIB).await;
    }
    assert_eq!(server.report().await.connections, 3);
}

async fn a_reply_a_cancellation_and_a_disconnection_race_to_one_outcome(link: LinkKind) {
    let (port, mut rng) = (ReservedPort::new(), Rng::with_seed(1));
    let endpoint = LocalEndpoint::builder().build().unwrap();
    for round in 0..30 {
        let (puppet, path) = (Puppet::default(), Path::ALL[round % 3]);
        let server = puppet.mount(Server::builder().endpoint(endpoint.clone()), path, MIB);
        let serving = tokio::spawn(server.bind(port.address()).await.unwrap().serve());
        let channel = connect(link, Channel::builder(port.address())).await;
        let clients = Client::all(&channel);

        let calls = (0..60).map(|call| {
            let (size, start) = (call * 150, rng.usize(..30));
            let patience = if rng.bool() { Some(rng.usize(..30)) } else { None };
            let call = clients[call % 3].unary(tagged(&call.to_string(), echo(size)));
            tokio::spawn(async move {
                yield_times(start).await;
                let Some(patience) = patience else { return Some(call.await) };
                tokio::select! {
                    biased;
                    outcome = call => Some(outcome),
                    () = yield_times(patience) => None,
                }
            })
        });
        let calls: Vec<_> = calls.collect();
        yield_times(rng.usize(..40)).await;
        if rng.bool() {
            tokio::time::sleep(Duration::from_millis(rng.u64(..5))).await;
        }
        serving.abort();

        let outcomes = join_all(calls).await;
        until(async || endpoint.stats(), |it| it.connections == 0 && it.live_calls == 0).await;
        until(async || channel.stats(), |it| it.connections == 0 && it.live_calls == 0).await;
        for (call, outcome) in outcomes.into_iter().enumerate() {
            let runs = puppet.journal.progress(&call.to_string()).started;
            match outcome.unwrap() {
                None => assert!(runs <= 1),
                Some(Ok(response)) => {
                    assert_payload(&response.into_inner().payload, call * 150);
                    assert_eq!(runs, 1);
                }
                Some(outcome) => {
                    let status = failure(outcome, Code::Unavailable);
                    assert!(runs <= usize::from(!was_never_sent(&status)), "{status:?}");
                }
            }
        }
    }
}
