//! `kv load`: streams a file to the server, and commits it only if all of it could be read.

use std::io::BufRead;
use std::path::Path;

use futures::stream;
use tokio::sync::mpsc;

use crate::failure::Failure;
use crate::limits::{self, BATCH_WEIGHT};
use crate::lines::{BadLine, LineReader};
use crate::proto::LoadRequest;
use crate::proto::kv_native::KvClient;
use crate::{input, output};

pub(crate) async fn load(client: KvClient, path: &Path) -> Result<(), Failure> {
    let mut lines = LineReader::new(input::open(path)?);
    let (sender, mut receiver) = mpsc::channel(1);
    let batches = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    // A task of its own, since reading blocks this thread.
    let call = tokio::spawn(async move { client.load(batches).await });

    let mut may_have_committed = false;
    while !may_have_committed {
        let batch = read_batch(&mut lines).map_err(|error| {
            Failure::BadInput(format!("{}, {error}. Nothing was stored", input::name(path)))
        })?;
        let commit = batch.commit;
        if sender.send(batch).await.is_err() {
            break;
        }
        may_have_committed = commit;
    }
    drop(sender);

    let reply = call.await.expect("the call does not panic").map_err(|status| {
        let outcome = if may_have_committed && !weir_rpc::was_never_sent(&status) {
            "Either every line was stored or none was"
        } else {
            "Nothing was stored"
        };
        Failure::Failed(format!("{}. {outcome}", Failure::from(status)))
    })?;
    let stored = reply.into_inner().stored;
    output::lines([format!("stored {stored} {}", if stored == 1 { "entry" } else { "entries" })])
}

fn read_batch(lines: &mut LineReader<impl BufRead>) -> Result<LoadRequest, BadLine> {
    let (mut entries, mut weight) = (Vec::new(), 0);
    while weight < BATCH_WEIGHT {
        let Some(entry) = lines.next_entry()? else {
            return Ok(LoadRequest { entries, commit: true });
        };
        weight += limits::weight(&entry.key, &entry.value);
        entries.push(entry);
    }
    Ok(LoadRequest { entries, commit: false })
}
