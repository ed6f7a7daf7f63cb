//! What the server holds to for clients other than its own command.

use futures::stream;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::proto::{Entry, LoadRequest};
use super::{Kv, MAX_VALUE_BYTES};
use crate::process::printed;

#[tokio::test]
async fn health_is_mounted() {
    let kv = Kv::start();
    let mut health = HealthClient::new(kv.channel().await);
    let reply = health.check(HealthCheckRequest { service: "kv.Kv".into() }).await.unwrap();
    assert_eq!(reply.get_ref().status(), ServingStatus::Serving);
}

#[tokio::test]
async fn the_server_checks_sizes_itself() {
    let kv = Kv::start();
    let client = kv.client().await;
    for (key, value) in [(0, 1), (4097, 1), (1, MAX_VALUE_BYTES + 1)] {
        let entry = Entry { key: vec![0; key].into(), value: vec![0; value].into() };
        assert_eq!(client.put(entry).await.unwrap_err().code(), Code::InvalidArgument);
    }
}

#[tokio::test]
async fn a_load_needs_a_commit_and_no_bad_entry() {
    let kv = Kv::start();
    let client = kv.client().await;
    let good = Entry { key: "key".into(), value: "value".into() };
    for (entries, commit, cause) in [
        (vec![good.clone()], false, "the load ended without a commit"),
        (vec![good, Entry::default()], true, "entry 2: the key is empty"),
    ] {
        let load = client.load(stream::iter([LoadRequest { entries, commit }]));
        assert_eq!(load.await.unwrap_err().message(), cause);
    }
    assert_eq!(printed(kv.run(&["scan"])), "");
}
