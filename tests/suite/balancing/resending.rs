//! Idempotent calls that are sent again, after `Unavailable` or as a hedge.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tonic::Code;
use weir_rpc::{ChannelBuilder, LinkKind, was_never_sent};

use super::fleet::*;
use crate::support::*;

paused![
    an_unavailable_idempotent_call_goes_to_another_server,
    only_unavailable_is_retried_and_only_if_the_call_is_idempotent,
    retries_to_the_same_server_pause_and_end_within_the_timeout,
    retries_stay_within_their_budget,
    a_hedge_hides_a_slow_server_and_the_loser_is_cancelled,
    only_idempotent_calls_that_are_slow_are_hedged,
    a_copy_that_fails_leaves_the_other_to_answer,
    hedges_stay_within_their_budget_and_the_timeout,
];

const DELAY: Duration = Duration::from_millis(20);

fn idempotent(server: ChannelBuilder) -> ChannelBuilder {
    server.idempotent([UNARY])
}

fn hedging(server: ChannelBuilder) -> ChannelBuilder {
    idempotent(server).hedge_after(DELAY)
}

async fn an_unavailable_idempotent_call_goes_to_another_server() {
    for &protocol in PROTOCOLS {
        let fleet = Fleet::of(3, protocol).await;
        let channel = fleet.channel(|server| idempotent(server).max_retries(1));
        keep_calling(&channel, SECOND / 5).await;
        fleet.backends[0].set(Condition::Failing(Code::Unavailable));
        fleet.take_calls();
        assert_eq!(keep_calling(&channel, 2 * SECOND).await.failures, 0);
        let retries = channel.stats().retries as usize;
        assert!(retries > 0 && retries == fleet.take_calls()[0], "{retries} retries");
    }
}

async fn only_unavailable_is_retried_and_only_if_the_call_is_idempotent() {
    let fleet = Fleet::of(1, LinkKind::Auto).await;
    let (marked, unmarked) = (idempotent(fleet.builder(0)), fleet.builder(0));
    for (builder, code, runs) in [
        (&marked, Code::Unavailable, 4),
        (&marked, Code::Internal, 1),
        (&marked, Code::ResourceExhausted, 1),
        (&unmarked, Code::Unavailable, 1),
    ] {
        fleet.backends[0].set(Condition::Failing(code));
        for client in Client::all(&builder.connect_lazy()) {
            let status = failure(client.unary(echo(8)).await, code);
            assert_eq!((status.message(), was_never_sent(&status)), ("sick", false));
            assert_eq!(fleet.take_calls(), [runs]);
        }
    }
}

async fn retries_to_the_same_server_pause_and_end_within_the_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(300);
    let fleet = Fleet::of(1, LinkKind::Auto).await;
    let builder = idempotent(fleet.builder(0)).max_retries(u32::MAX).timeout(TIMEOUT);
    for client in Client::all(&builder.connect().await.unwrap()) {
        fleet.backends[0].set(Condition::Failing(Code::Unavailable));
        let started = Instant::now();
        assert!(client.unary(echo(8)).await.is_err() && started.elapsed() <= TIMEOUT);
        assert!((4..=6).contains(&fleet.take_calls()[0]));

        let (outcome, ()) = tokio::join!(client.unary(echo(8)), async {
            sleep(TIMEOUT / 3).await;
            fleet.backends[0].set(Condition::Well);
        });
        outcome.unwrap();
        fleet.take_calls();
    }
}

async fn retries_stay_within_their_budget() {
    let fleet = Fleet::of(1, LinkKind::Auto).await;
    let [client, ..] = Client::all(&idempotent(fleet.builder(0)).connect_lazy());
    let runs_of = async |calls, condition| {
        fleet.backends[0].set(condition);
        join_all((0..calls).map(|_| client.unary(echo(8)))).await;
        fleet.take_calls()[0]
    };
    let unavailable = Condition::Failing(Code::Unavailable);
    assert_eq!(runs_of(200, unavailable).await, 200 + 100);
    assert_eq!(runs_of(200, unavailable).await, 200);
    runs_of(50, Condition::Well).await;
    assert_eq!(runs_of(200, unavailable).await, 200 + 10);
}

async fn a_hedge_hides_a_slow_server_and_the_loser_is_cancelled() {
    for &protocol in PROTOCOLS {
        let fleet = Fleet::of(3, protocol).await;
        let (plain, hedged) = (fleet.channel(idempotent), fleet.channel(hedging));
        tokio::join!(keep_calling(&plain, SECOND / 5), keep_calling(&hedged, SECOND / 5));
        fleet.backends[2].set(Condition::Slow(SECOND));
        let tally = keep_calling(&hedged, 2 * SECOND).await;
        assert!(tally.failures == 0 && tally.longest < 2 * DELAY, "{tally:?}");
        assert!(hedged.stats().retries < tally.calls as u64 / 20);
        assert_eq!(hedged.stats().live_calls, 0);
        assert!(keep_calling(&plain, SECOND / 5).await.longest >= SECOND);
    }
}

async fn only_idempotent_calls_that_are_slow_are_hedged() {
    let fleet = Fleet::of(1, LinkKind::Auto).await;
    let (marked, unmarked) = (hedging(fleet.builder(0)), fleet.builder(0).hedge_after(DELAY));
    let slow = Condition::Slow(SECOND);
    for (builder, condition, runs) in
        [(&marked, slow, 2), (&marked, Condition::Well, 1), (&unmarked, slow, 1)]
    {
        fleet.backends[0].set(condition);
        for client in Client::all(&builder.connect().await.unwrap()) {
            client.unary(echo(8)).await.unwrap();
            assert_eq!(fleet.take_calls(), [runs]);
        }
    }
}

async fn a_copy_that_fails_leaves_the_other_to_answer() {
    let fleet = Fleet::of(1, LinkKind::Auto).await;
    for client in Client::all(&hedging(fleet.builder(0)).connect().await.unwrap()) {
        fleet.backends[0].set(Condition::Slow(SECOND));
        let (outcome, ()) = tokio::join!(client.unary(echo(8)), async {
            sleep(DELAY / 2).await;
            fleet.backends[0].set(Condition::Failing(Code::Internal));
        });
        outcome.unwrap();
        assert_eq!(fleet.take_calls(), [2]);
    }
}

async fn hedges_stay_within_their_budget_and_the_timeout() {
    let fleet = Fleet::of(1, LinkKind::Auto).await;
    let builder = hedging(fleet.builder(0)).timeout(SECOND);
    let [client, ..] = Client::all(&builder.connect().await.unwrap());
    fleet.backends[0].set(Condition::Slow(AN_HOUR));
    let started = Instant::now();
    for outcome in join_all((0..300).map(|_| client.unary(echo(8)))).await {
        assert!(!was_never_sent(&failure(outcome, Code::DeadlineExceeded)));
    }
    assert!(started.elapsed() < SECOND + DELAY / 2);
    assert_eq!(fleet.take_calls(), [300 + 100]);
}
