//! `weir top`, and the metrics for Prometheus.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Server, assert_fails_with, bench, next_line, text, weir};

const METHOD: &str = "/weir.echo.Native/Echo";

pub(super) fn get(url: &str) -> String {
    let (address, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let (mut socket, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(socket, "GET /{path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
    socket.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn top_needs_the_servers_consent() {
    let server = Server::start("");
    assert_fails_with(&weir(&format!("top {} -n 1", server.1)).output().unwrap(), "--expose-stats");
}

#[test]
fn top_shows_rates_tails_connections_and_slow_calls_under_load() {
    let server = Server::start("--expose-stats --shards 2");
    let load = weir(&format!("bench {} --rate 500 --duration 10m", server.1)).spawn().unwrap();
    let _load = Server(Some(load), String::new());
    let folder = tempfile::tempdir().unwrap();
    let mut top = weir(&format!("top {} -n 2 --interval 100ms --hlog top.hlog", server.1));
    top.current_dir(&folder);
    let mut screens = (0..300).map(|_| text(&top.output().unwrap().stdout).to_owned());
    let screen = screens.find(|screen| screen.contains("method served")).unwrap();
    for part in [METHOD, "calls/s", "p99.9", "handler", "from 127.0.0.1:", "allowance", "slowest"] {
        assert!(screen.contains(part), "{part}: {screen}");
    }
    let log = std::fs::read_to_string(folder.path().join("top.hlog")).unwrap();
    assert!(log.contains(&format!("Tag=server:{METHOD}:handler,")), "{log}");
}

#[test]
fn prometheus_is_answered_by_the_server_or_by_top() {
    let mut server = Server::start("--expose-stats --prometheus 127.0.0.1:0");
    let own = next_line(server.0.as_mut().unwrap(), "metrics at ");
    let mut top = weir(&format!("top {} --prometheus 127.0.0.1:0", server.1)).spawn().unwrap();
    let url = next_line(&mut top, "metrics at ");
    let top = Server(Some(top), url);

    let calls = bench(&format!("{} --rate 1k", server.1))["calls"].as_u64().unwrap();
    for url in [&own, &top.1] {
        let (page, name) =
            (get(url), format!("weir_server_call_seconds_count{{method={METHOD:?}}} "));
        let count = page.lines().find_map(|line| line.strip_prefix(&name)).expect(&page);
        assert!(count.parse::<u64>().unwrap() >= calls && page.ends_with("# EOF\n"), "{page}");
        assert!(get(&url.replace("metrics", "other")).starts_with("HTTP/1.1 404"));
    }
    drop(server);
    assert!(get(&top.1).starts_with("HTTP/1.1 502"));
}
