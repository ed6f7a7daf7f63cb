//! Servers that fail far more calls than the others.

use std::time::Duration;

use tokio::time::sleep;
use tonic::Code;
use weir_rpc::LinkKind;

use super::fleet::*;
use crate::support::*;

paused![
    a_server_that_fails_every_call_is_ejected_and_gets_its_share_back,
    every_way_of_failing_ejects,
    an_ejection_that_recurs_grows_longer,
    errors_that_blame_the_request_eject_nobody,
    failures_that_all_servers_share_eject_nobody,
    at_least_half_of_the_servers_stay_in_use,
    an_ejected_server_is_still_the_last_resort,
];

async fn a_server_that_fails_every_call_is_ejected_and_gets_its_share_back() {
    for &protocol in PROTOCOLS {
        let fleet = Fleet::of(3, protocol).await;
        let channel = fleet.channel(|server| server);
        fleet.backends[1].set(Condition::Failing(Code::Unavailable));
        let tally = keep_calling(&channel, 2 * SECOND).await;
        assert!(tally.failures > 0 && tally.failures < tally.calls / 50, "{tally:?}");

        fleet.backends[1].set(Condition::Well);
        sleep(2 * SECOND).await;
        fleet.take_calls();
        assert_eq!(keep_calling(&channel, 2 * SECOND).await.failures, 0);
        let shares = fleet.take_shares();
        assert!(shares.iter().all(|&share| share > 27), "{shares:?}");
    }
}

async fn every_way_of_failing_ejects() {
    let codes = [Code::Internal, Code::Unknown, Code::Unimplemented, Code::ResourceExhausted];
    let others = [Condition::Flaky(2), Condition::Slow(AN_HOUR)];
    for condition in codes.map(Condition::Failing).into_iter().chain(others) {
        let fleet = Fleet::of(3, LinkKind::Auto).await;
        let channel = fleet.channel(|server| server.timeout(Duration::from_millis(60)));
        fleet.backends[0].set(condition);
        keep_calling(&channel, SECOND).await;
        let tally = keep_calling(&channel, 2 * SECOND).await;
        assert!(tally.failures < tally.calls / 50, "{condition:?}: {tally:?}");
    }
}

/// So even a caller who makes only one call a second sees few failures.
async fn an_ejection_that_recurs_grows_longer() {
    let fleet = Fleet::of(3, LinkKind::Auto).await;
    let [client, ..] = Client::all(&fleet.channel(|server| server));
    fleet.backends[2].set(Condition::Failing(Code::Internal));
    let failures_in = async |seconds| {
        let mut failures = 0;
        for _ in 0..seconds {
            failures += usize::from(client.unary(echo(8)).await.is_err());
            sleep(SECOND).await;
        }
        failures
    };
    failures_in(100).await;
    assert!((1..10).contains(&failures_in(200).await));
}

async fn errors_that_blame_the_request_eject_nobody() {
    for code in [Code::NotFound, Code::InvalidArgument, Code::PermissionDenied, Code::Aborted] {
        let fleet = Fleet::of(3, LinkKind::Auto).await;
        fleet.backends[0].set(Condition::Failing(code));
        keep_calling(&fleet.channel(|server| server), SECOND).await;
        assert!(fleet.take_shares()[0] > 27, "{code:?}");
    }
}

async fn failures_that_all_servers_share_eject_nobody() {
    let fleet = Fleet::of(4, LinkKind::Auto).await;
    let channel = fleet.channel(|server| server);
    keep_calling(&channel, SECOND / 10).await;
    fleet.backends.iter().for_each(|backend| backend.set(Condition::Failing(Code::Internal)));
    keep_calling(&channel, 2 * SECOND).await;
    fleet.take_calls();
    keep_calling(&channel, SECOND).await;
    let shares = fleet.take_shares();
    assert!(shares.iter().all(|&share| share > 18), "{shares:?}");
}

async fn at_least_half_of_the_servers_stay_in_use() {
    let fleet = Fleet::of(4, LinkKind::Auto).await;
    let channel = fleet.channel(|server| server);
    // Each is an outlier when it falls sick.
    for backend in &fleet.backends[1..] {
        backend.set(Condition::Failing(Code::Internal));
        keep_calling(&channel, SECOND / 4).await;
    }
    fleet.take_calls();
    keep_calling(&channel, 3 * SECOND).await;
    let healthy_share = fleet.take_shares()[0];
    assert!((42..58).contains(&healthy_share), "{healthy_share}%");
}

async fn an_ejected_server_is_still_the_last_resort() {
    let fleet = Fleet::of(2, LinkKind::Auto).await;
    let channel = fleet.channel(|server| server);
    fleet.backends[0].set(Condition::Failing(Code::Internal));
    keep_calling(&channel, SECOND / 4).await;
    fleet.backends[0].set(Condition::Well);
    fleet.take_calls();
    keep_calling(&channel, SECOND / 10).await;
    assert_eq!(fleet.take_calls()[0], 0);

    fleet.network.host("server-1").kill();
    sleep(SECOND / 10).await;
    assert_eq!(keep_calling(&channel, SECOND / 10).await.failures, 0);
}
