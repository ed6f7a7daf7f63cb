//! Handlers that have opted to finish when their caller leaves.

use std::time::Duration;

use tokio::sync::oneshot;
use tonic::{Code, Request};
use weir_rpc::{Channel, LinkKind, Server, ServerBuilder};
use weir_tests::{Path, Puppet};

use crate::support::*;

on_host_links![a_handler_can_finish_after_its_caller_has_left_and_sees_that_it_has];

once![a_shutdown_waits_for_such_a_handler_up_to_its_limit, handlers_without_callers_cannot_pile_up,];

fn completing(puppet: &Puppet, path: Path) -> ServerBuilder {
    puppet.mount(Server::builder().run_to_completion(["/suite.Puppet/Unary"]), path, MIB)
}

async fn abandon(client: &Client, puppet: &Puppet, tag: &str, count: usize) {
    let calls: Vec<_> = (0..count).map(|_| tokio::spawn(client.unary(wait(tag)))).collect();
    until(async || puppet.journal.progress(tag), |progress| progress.started == count).await;
    assert_eq!(puppet.journal.progress(tag).saw_cancellation, 0);
    calls.iter().for_each(|call| call.abort());
    until(async || puppet.journal.progress(tag), |it| it.saw_cancellation == count).await;
}

async fn a_handler_can_finish_after_its_caller_has_left_and_sees_that_it_has(link: LinkKind) {
    for path in Path::ALL {
        let puppet = Puppet::default();
        let progress = |tag| puppet.journal.progress(tag);
        let channel = serve_here(link, completing(&puppet, path).bind(ANY_PORT).await).await;
        let client = Client::new(Path::Native, channel.clone());
        client.assert_echoes(8).await;

        abandon(&client, &puppet, "cancelled", 1).await;
        let mut hasty = Request::new(wait("late"));
        hasty.set_timeout(Duration::from_millis(200));
        failure(client.unary(hasty).await, Code::DeadlineExceeded);
        until(async || progress("late"), |it| it.saw_cancellation == it.started).await;

        // A method that has not opted is dropped, as ever.
        drop(client.download(wait("default")).await.unwrap());
        until(async || progress("default"), |progress| progress.dropped == 1).await;

        ["cancelled", "late"].iter().for_each(|tag| puppet.journal.release(tag));
        until(async || channel.stats().live_calls, |&calls| calls == 0).await;
        assert_eq!((progress("cancelled").dropped, progress("late").dropped), (0, 0));
    }
}

async fn a_shutdown_waits_for_such_a_handler_up_to_its_limit() {
    for (limit, finishes) in [(AN_HOUR, true), (Duration::from_millis(50), false)] {
        let puppet = Puppet::default();
        let server = completing(&puppet, Path::Tonic).shutdown_timeout(limit);
        let server = server.bind(ANY_PORT).await.unwrap();
        let (channel, (stop, stopped)) =
            (Channel::builder(server.local_addr()), oneshot::channel());
        let serving = tokio::spawn(server.serve_with_shutdown(async { stopped.await.unwrap() }));
        let channel = channel.connect_lazy();
        abandon(&Client::new(Path::Tonic, channel.clone()), &puppet, "last", 1).await;

        stop.send(()).unwrap();
        until(async || channel.stats().connections, |&count| count == 0).await;
        if finishes {
            assert!(!serving.is_finished());
            puppet.journal.release("last");
        }
        serving.await.unwrap().unwrap();
        until(async || channel.stats().live_calls, |&calls| calls == 0).await;
        assert_eq!(puppet.journal.progress("last").dropped, usize::from(!finishes));
    }
}

async fn handlers_without_callers_cannot_pile_up() {
    let puppet = Puppet::default();
    let server = completing(&puppet, Path::Native).bind(ANY_PORT).await;
    let client = Client::new(Path::Native, serve_here(LinkKind::Shm, server).await);
    for tag in ["a", "b", "c", "d"] {
        abandon(&client, &puppet, tag, 1024).await;
    }
    let status = failure(client.unary(echo(8)).await, Code::ResourceExhausted);
    assert_mentions(status.message(), &["4096 handlers"]);
    puppet.journal.release("a");
    until(async || client.unary(echo(8)).await, Result::is_ok).await.unwrap();

    let wrong = Server::builder().run_to_completion(["Put"]).bind(ANY_PORT).await;
    assert_mentions(wrong.unwrap_err(), &["run_to_completion has \"Put\""]);
    for (path, misspelt) in [(Path::Tonic, "/suite.Pupet/*"), (Path::Native, "/suite.Puppet/Unray")]
    {
        let server = puppet.mount(Server::builder().run_to_completion([misspelt]), path, MIB);
        assert_mentions(server.bind(ANY_PORT).await.unwrap_err(), &[misspelt, "does not serve"]);
    }
}
