//! What is ready leaves together, and a lone message leaves at once.

use std::sync::mpsc;

use futures::future::join_all;
use futures::{FutureExt, stream};
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use weir_rpc::fault::Network;
use weir_rpc::{Channel, LinkKind, Server};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    joined_calls_share_packets,
    the_calls_of_many_tasks_share_packets,
    the_ready_messages_of_a_download_share_packets,
    the_ready_messages_of_an_upload_share_packets,
    the_ready_messages_of_an_exchange_share_packets,
    a_short_burst_on_an_open_stream_leaves_together,
    a_lone_request_leaves_in_its_first_poll,
    a_lone_message_waits_for_no_timer_even_after_a_burst,
];

paused![the_replies_to_a_burst_share_packets];

const CALLS: usize = 64;
const MESSAGES: usize = 1000;
const SIZE: usize = 16;

/// Runs `work` between every pair of stubs, and checks that the client and the server send no more
/// packets for it than `most` allows each. Packets that only carry quota count too.
async fn assert_packets(link: LinkKind, most: [usize; 2], work: impl AsyncFn(&Client)) {
    let server = ServerProcess::start(link).await;
    for path in Path::ALL {
        let channel = server.channel(path).await;
        let sent = async || [channel.stats().packets_sent, server.report().await.packets_sent];
        for client in Client::all(&channel) {
            let before = sent().await;
            work(&client).await;
            let after = sent().await;
            for (index, end) in ["client", "server"].into_iter().enumerate() {
                let packets = (after[index] - before[index]) as usize;
                let stub = &client.name;
                assert!(
                    (1..=most[index]).contains(&packets),
                    "{stub} to {path:?}: {packets} from the {end}"
                );
            }
        }
    }
}

/// A server holds replies back only while its handlers are quick, which depends on the machine. So
/// replies are counted on a paused clock, in `the_replies_to_a_burst_share_packets`.
fn rounds_and_most_packets(link: LinkKind) -> (usize, [usize; 2]) {
    // On an emulated CPU few replies share a packet, so few tasks are ready to call again together.
    let (rounds, packets_per_round) = if is_rdma(link) { (3, CALLS - 8) } else { (8, CALLS / 4) };
    (rounds, [rounds * packets_per_round, usize::MAX])
}

async fn the_replies_to_a_burst_share_packets() {
    let network = Network::new(1);
    let (store, app) = (network.host("store").endpoint(), network.host("app").endpoint());
    let server = Server::builder().endpoint(store.clone()).add_service(Puppet::default().tonic());
    tokio::spawn(server.bind("0.0.0.0:50051").await.unwrap().serve());
    let channel = Channel::builder("store:50051").endpoint(app).connect().await.unwrap();
    for client in Client::all(&channel) {
        let before = store.stats().packets_sent;
        join_all((0..CALLS).map(|_| client.assert_echoes(SIZE))).await;
        let packets = store.stats().packets_sent - before;
        assert!(packets as usize <= CALLS / 4, "{packets} packets to {}", client.name);
    }
}

async fn joined_calls_share_packets(link: LinkKind) {
    let (rounds, most) = rounds_and_most_packets(link);
    assert_packets(link, most, async |client| {
        for _ in 0..rounds {
            join_all((0..CALLS).map(|_| client.assert_echoes(SIZE))).await;
        }
    })
    .await;
}

async fn the_calls_of_many_tasks_share_packets(link: LinkKind) {
    let (rounds, most) = rounds_and_most_packets(link);
    assert_packets(link, most, async |client| {
        let tasks = std::iter::repeat_n(client.clone(), CALLS).map(|client| {
            tokio::spawn(async move {
                for _ in 0..rounds {
                    client.assert_echoes(SIZE).await;
                }
            })
        });
        join_all(tasks).await.into_iter().for_each(Result::unwrap);
    })
    .await;
}

async fn the_ready_messages_of_a_download_share_packets(link: LinkKind) {
    assert_packets(link, [MESSAGES / 8; 2], async |client| {
        let mut replies = client.download(fetch(&[SIZE; MESSAGES])).await.unwrap().into_inner();
        replies.assert_rest(&[SIZE; MESSAGES]).await;
    })
    .await;
}

async fn the_ready_messages_of_an_upload_share_packets(link: LinkKind) {
    assert_packets(link, [MESSAGES / 8; 2], async |client| {
        let reply = client.upload(stream::iter(vec![echo(SIZE); MESSAGES])).await.unwrap();
        assert_eq!(reply.get_ref().uploaded_bytes, (SIZE * MESSAGES) as u64);
    })
    .await;
}

async fn the_ready_messages_of_an_exchange_share_packets(link: LinkKind) {
    assert_packets(link, [MESSAGES / 8; 2], async |client| {
        let replies = client.exchange(stream::iter(vec![echo(SIZE); MESSAGES])).await.unwrap();
        replies.into_inner().assert_rest(&[SIZE; MESSAGES]).await;
    })
    .await;
}

/// A long stream runs out of quota, and so is batched anyway. These bursts find the link idle.
async fn a_short_burst_on_an_open_stream_leaves_together(link: LinkKind) {
    const BURSTS: usize = 20;
    const BURST: usize = 16;
    // Each burst may take a packet and a grant, and the stream's start and end take a few more.
    assert_packets(link, [2 * BURSTS + 8; 2], async |client| {
        let (sender, orders) = open_stream([]);
        let mut replies = client.exchange(orders).await.unwrap().into_inner();
        for _ in 0..BURSTS {
            (0..BURST).for_each(|_| sender.unbounded_send(echo(SIZE)).unwrap());
            for _ in 0..BURST {
                replies.assert_next(SIZE).await;
            }
        }
        drop(sender);
        replies.assert_rest(&[]).await;
    })
    .await;
}

/// The client's only thread is blocked from that poll until the handler has started.
async fn a_lone_request_leaves_in_its_first_poll(link: LinkKind) {
    const CALLS: usize = 3;
    let settings = Settings { keep_alive: Some((AN_HOUR, AN_HOUR)), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    for stub in Path::ALL {
        let (address, (resume, resumed)) = (server.address(), mpsc::channel());
        let tag = move |call| format!("{stub:?} {call}");
        let calling = on_runtime(Builder::new_current_thread(), async move || {
            // Keepalive's thread would send the request for a runtime that is blocked.
            let builder = Channel::builder(address).keep_alive_interval(None);
            let client = Client::new(stub, connect(link, builder).await);
            for call in 0..CALLS {
                let mut call = client.unary(wait(&tag(call)));
                assert!((&mut call).now_or_never().is_none());
                let Ok(()) = resumed.recv() else { return };
                call.await.unwrap();
            }
        });
        tokio::join!(calling, async {
            for call in 0..CALLS {
                server.until_tag(&tag(call), |progress| progress.started == 1).await;
                server.release(&tag(call)).await;
                resume.send(()).unwrap();
            }
        });
    }
}

/// Neither end has timers or keepalive, so a message that is held back for a batch never leaves.
async fn a_lone_message_waits_for_no_timer_even_after_a_burst(link: LinkKind) {
    for path in Path::ALL {
        let ((tell, told), (stop, stopped)) = (oneshot::channel(), oneshot::channel::<()>());
        let server = without_timers(async move || {
            let server = Server::builder().keep_alive_interval(None);
            let server = Puppet::default().mount(server, path, MIB).bind(ANY_PORT).await.unwrap();
            tell.send(server.local_addr()).unwrap();
            tokio::spawn(server.serve());
            stopped.await.unwrap_err();
        });
        let client = without_timers(async move || {
            let builder = Channel::builder(told.await.unwrap()).keep_alive_interval(None);
            for client in Client::all(&connect(link, builder).await) {
                println!("{} to {path:?}", client.name);
                alternate_bursts_and_lone_messages(&client).await;
            }
            drop(stop);
        });
        or_fail("a message was held back", async { tokio::join!(server, client) }).await;
    }
}

async fn alternate_bursts_and_lone_messages(client: &Client) {
    const BURSTS: [usize; 7] = [1, 1, 40, 1, 1, 2, 1];
    for burst in BURSTS {
        join_all((0..burst).map(|size| client.assert_echoes(size))).await;
    }
    let (sender, orders) = open_stream([]);
    let mut replies = client.exchange(orders).await.unwrap().into_inner();
    for burst in BURSTS {
        (0..burst).for_each(|size| sender.unbounded_send(echo(size)).unwrap());
        for size in 0..burst {
            replies.assert_next(size).await;
        }
    }
    drop(sender);
    replies.assert_rest(&[]).await;
}
