//! Soft-RoCE behind `tests/vendors/profiles.c`, which takes on the profile that `VENDOR` names.

use futures::future::join_all;
use rustix::process::{Resource, Rlimit, setrlimit};
use weir_tests::control::Settings;

use super::*;
use crate::attachments::{assert_reflects, buffer};

fn vendor() -> String {
    std::env::var("VENDOR").expect("this test must be run by scripts/softroce")
}

/// What `weir doctor` would say.
fn finding(check: &str) -> String {
    let findings = LocalEndpoint::builder().examine(None).unwrap();
    findings.into_iter().find(|it| it.check == check).expect("it has no such finding").detail
}

fn promised_peers() -> usize {
    finding("peers").split(' ').next().unwrap().parse().unwrap()
}

/// Lets this process, and those that it starts from now on, pin any amount.
fn lift_memlock() {
    setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }).unwrap();
}

mod each {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device: see scripts/softroce"]
    fn calls_and_attachments_cross_and_no_receiver_is_ever_not_ready() {
        in_guest(async {
            let has_windows = ["mlx5", "irdma"].contains(&&*vendor());
            assert_mentions(finding("loans"), &[if has_windows { "in place" } else { "copied" }]);
            let promised_before = promised_peers();
            let (before, server) = (refusals(), ServerProcess::start(LinkKind::Rdma).await);
            let (channel, client) = (server.channel(Path::Tonic).await, server.client().await);
            for size in [0, 40, 90, 200, 4 * KIB, 5 * KIB, MIB] {
                client.assert_echoes(size).await;
            }
            let sizes = [[8; 200].as_slice(), &[3 * KIB; 100], &[70 * KIB; 8]].concat();
            join_all(sizes.into_iter().map(|size| client.assert_echoes(size))).await;

            assert_reflects(&client, buffer(300 * KIB)).await;
            let stats = until(async || channel.stats(), |stats| stats.open_loans == 0).await;
            let expected = if has_windows { (2, 0) } else { (0, 2) };
            assert_eq!((stats.direct_attachments, stats.copied_attachments), expected);
            assert_eq!(refusals(), before);
            assert!(promised_peers() < promised_before, "the open link's memory must count");
        });
    }

    #[test]
    #[ignore = "needs an RDMA device: see scripts/softroce"]
    fn multiplexers_carry_calls_and_attachments_and_leave_no_memory_pinned() {
        let mut promised_before = 0;
        in_guest(async {
            promised_before = promised_peers();
            trunks::calls_and_attachments_cross().await;
        });
        in_guest(async { assert_eq!(promised_peers(), promised_before) });
    }

    /// It comes last, since it lifts the limit.
    #[test]
    #[ignore = "needs an RDMA device: see scripts/softroce"]
    fn the_peers_that_were_promised_fit_in_memlock_and_a_refusal_names_that() {
        in_guest(async {
            let promised = promised_peers();
            println!("{promised} peers are promised");
            assert!(promised >= 32);
            let settings = Settings { servers: promised + 20, ..Settings::default() };
            let server = ServerProcess::here(LinkKind::Rdma, settings).await;
            lift_memlock();
            let endpoint = LocalEndpoint::builder().idle_timeout(AN_HOUR).build().unwrap();
            let mut channels = Vec::new();
            for address in &server.addresses {
                let builder = Channel::builder(address).link(LinkKind::Rdma);
                match builder.endpoint(endpoint.clone()).connect().await {
                    Ok(channel) => channels.push(channel),
                    Err(refusal) => {
                        assert_mentions(refusal, &["memlock"]);
                        break;
                    }
                }
            }
            assert!((promised..promised + 20).contains(&channels.len()), "{}", channels.len());
            for channel in [&channels[0], &channels[promised - 1]] {
                Client::new(Path::Native, channel.clone()).assert_echoes(100 * KIB).await;
            }
        });
    }
}

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn small_queues_are_joined_by_further_links() {
    in_guest(async {
        lift_memlock();
        let settings = Settings { servers: 30, ..Settings::default() };
        let server = ServerProcess::with(LinkKind::Rdma, settings).await;
        let endpoint = LocalEndpoint::builder().idle_timeout(AN_HOUR).build().unwrap();
        let clients = server.clients_from(&endpoint).await;
        join_all(clients.iter().map(|client| client.assert_echoes(5 * KIB))).await;
        assert_eq!(server.report().await.queue_pairs, 60);
    });
}

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn an_iwarp_device_is_told_what_it_lacks() {
    in_guest(assert_works_without_rdma("speaks iWARP, and lacks RoCE or InfiniBand"));
}

/// Each slow call of either process is held until a bystander has had an answer. One that held a
/// runtime or a worker's lock would therefore never end.
#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn slow_calls_hold_up_no_other_connection_and_devices_are_surveyed_once() {
    use std::sync::{Arc, Mutex};

    use tokio::io::{AsyncBufReadExt, BufReader};

    in_guest(async {
        let settings = Settings { servers: 3, ..Settings::default() };
        let server = ServerProcess::with(LinkKind::Rdma, settings).await;
        let endpoint = LocalEndpoint::builder().idle_timeout(std::time::Duration::from_secs(1));
        let endpoint = endpoint.build().unwrap();
        let dial = async |index: usize| {
            let builder = Channel::builder(server.addresses[index]).endpoint(endpoint.clone());
            Client::new(Path::Native, connect(LinkKind::Rdma, builder).await)
        };
        let bystander = Arc::new(dial(0).await);
        let _keeps_it_open = bystander.download(wait("open")).await.unwrap();

        let path = std::env::var("VENDOR_GATE").unwrap();
        let gate = tokio::net::UnixListener::bind(&path).unwrap();
        let _undo = Undo(|| std::fs::remove_file(&path).unwrap());
        let held = Arc::new(Mutex::new(Vec::new()));
        let names = held.clone();
        let keeper = tokio::spawn(async move {
            loop {
                let mut call = BufReader::new(gate.accept().await.unwrap().0).lines();
                let name = call.next_line().await.unwrap().unwrap();
                bystander.assert_echoes(8).await;
                names.lock().unwrap().push(name);
            }
        });
        for index in [1, 2] {
            let passer_by = dial(index).await;
            passer_by.assert_echoes(MIB).await;
            assert_reflects(&passer_by, buffer(index * 100 * KIB)).await;
            drop(passer_by);
            server.until(|report| report.queue_pairs == 2).await;
            until(async || endpoint.stats().queue_pairs, |&count| count == 2).await;
        }
        keeper.abort();
        let held = held.lock().unwrap().join(" ");
        assert_mentions(&held, &["create_qp", "modify_qp", "destroy_qp", "reg_mr"]);
        assert!(!held.contains("open_device"), "{held}");
    });
}
