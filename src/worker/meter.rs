//! Counts a worker's calls, and takes snapshots of its statistics.

use std::time::Duration;

use tonic::Code;

use super::route::Route;
use super::transport::Transport;
use crate::link::LinkKind;
use crate::protocol::{
    CallKey, Cause, ConnectionLoad, MethodId, MethodName, ResetCause, Role, ServerSpan,
};
use crate::stats::{
    ALWAYS_COUNTED, ConnectionStats, EndedCall, MAX_LISTED_CONNECTIONS, MethodTable, OTHER_METHODS,
    Stats,
};
use crate::units::Time;

pub(super) struct Meter {
    client: MethodTable,
    /// The row of each method that this process has called, by its identifier.
    client_rows: Vec<Option<usize>>,
    server: MethodTable,
}

impl Default for Meter {
    fn default() -> Self {
        let (client, server) = (MethodTable::new(Role::Client), MethodTable::new(Role::Server));
        Self { client, client_rows: Vec::new(), server }
    }
}

impl Meter {
    #[inline]
    pub(super) fn client_row(&mut self, method: &MethodName) -> usize {
        match self.client_rows.get(method.id.index()) {
            Some(&Some(row)) => row,
            _ => self.add_client_row(method),
        }
    }

    #[cold]
    fn add_client_row(&mut self, method: &MethodName) -> usize {
        let index = method.id.index();
        self.client_rows.resize(self.client_rows.len().max(index + 1), None);
        let path = if method.id == MethodId::SPARE { OTHER_METHODS } else { &method.path };
        *self.client_rows[index].insert(self.client.row(path))
    }

    /// Counts a client's call that ends now. It must not have been released. One that is dropped
    /// has no `outcome`.
    #[inline]
    pub(super) fn count_call(
        &mut self,
        (transport, key): (&mut Transport, CallKey),
        row: usize,
        (started, now): (Time, Time),
        outcome: Option<Code>,
    ) {
        let outcome = outcome.unwrap_or_else(|| failure_code(transport, key, Code::Cancelled));
        let succeeded = outcome == Code::Ok;
        self.client.record(row, now.nanos_since(started), outcome);
        if now >= started + ALWAYS_COUNTED
            || !succeeded
            || transport.protocol().timing(key).is_noted()
        {
            count_stages(&mut self.client, (transport, key), row, (started, now), succeeded);
        }
    }

    /// The same for a server's call.
    #[inline]
    pub(super) fn count_served(
        &mut self,
        (transport, key): (&mut Transport, CallKey),
        (route, span): (&Route, &ServerSpan),
        now: Time,
        outcome: Option<Code>,
    ) {
        // Only a method that has proved to exist gets a histogram.
        let row = match (route.stats_row.get(), outcome) {
            (Some(&row), _) => row,
            (None, Some(Code::Unimplemented)) => self.server.row(OTHER_METHODS),
            (None, _) => *route.stats_row.get_or_init(|| self.server.row(&route.path)),
        };
        let outcome = match outcome {
            None => failure_code(transport, key, Code::Cancelled),
            // A server ends calls that it has refused, or that have been cancelled, with this code.
            Some(Code::Aborted) => failure_code(transport, key, Code::Aborted),
            Some(code) => code,
        };
        let succeeded = outcome == Code::Ok;
        self.server.record(row, now.nanos_since(span.arrived), outcome);
        if !succeeded || transport.protocol().timing(key).is_noted() {
            transport.protocol().timing(key).set_span(now, *span);
            count_stages(&mut self.server, (transport, key), row, (span.arrived, now), succeeded);
        }
    }

    pub(super) fn snapshot(&self, now: Time, transports: &mut [Transport]) -> Stats {
        let mut stats = Stats {
            client: self.client.methods(now),
            server: self.server.methods(now),
            client_by_peer: self.client.peers(),
            server_by_peer: self.server.peers(),
            ..Stats::default()
        };
        for transport in transports {
            let loads: Vec<_> = transport.protocol().connection_loads().collect();
            count_links(&mut stats, transport, &loads);
            stats.busiest_connections.extend(busiest_connections(transport, loads));
            let (usage, protocol) = (transport.link().usage(), transport.protocol());
            let counters = protocol.counters();
            stats.connections += protocol.connection_count() as u64;
            stats.live_calls += protocol.call_count() as u64;
            stats.queue_pairs += usage.queue_pairs;
            stats.pinned_bytes += usage.pinned_bytes;
            stats.buffered_bytes += counters.buffered_bytes as u64;
            stats.lent_slots += counters.lent_slots.into_iter().map(u64::from).sum::<u64>();
            stats.quota_stalls += counters.quota_stalls;
            stats.packets_sent += counters.packets_sent;
            stats.direct_attachments += counters.attachments.direct;
            stats.copied_attachments += counters.attachments.copied;
            stats.open_loans += protocol.loan_count() as u64;
            stats.shed_calls += counters.shed_calls;
            stats.unsent_reply_bytes += protocol.unsent_reply_bytes() as u64;
        }
        ConnectionStats::keep_busiest(&mut stats.busiest_connections);
        stats
    }
}

/// The code that the client of a failed call has been given.
#[cold]
fn failure_code(transport: &mut Transport, key: CallKey, otherwise: Code) -> Code {
    match transport.protocol().call(key).failure().map(|failure| &failure.cause) {
        None | Some(Cause::Answered) => otherwise,
        Some(Cause::Reset(ResetCause::Cancelled)) => Code::Cancelled,
        Some(Cause::Reset(ResetCause::DeadlineExceeded)) => Code::DeadlineExceeded,
        Some(
            Cause::Closed(_)
            | Cause::GoingAway
            | Cause::Reset(ResetCause::Lost | ResetCause::Refused),
        ) => Code::Unavailable,
        Some(Cause::Reset(_) | Cause::QueueFull(_)) => Code::ResourceExhausted,
    }
}

#[cold]
fn count_stages(
    table: &mut MethodTable,
    (transport, key): (&mut Transport, CallKey),
    row: usize,
    (started, now): (Time, Time),
    succeeded: bool,
) {
    let latency: Duration = now.since(started);
    let split = transport.protocol().split(now, key, latency);
    // The connection may have closed, and a later one may have its identifier.
    let peer = transport.peer(split.connection).filter(|peer| peer.admitted <= started);
    let ended = EndedCall {
        at: now,
        latency,
        succeeded,
        stages: [Some(split.quota), split.wire, split.queue, split.handler],
        weight: split.weight,
        peer: peer.map(|peer| &peer.address),
        trace_id: split.trace_id,
    };
    table.record_stages(row, &ended);
}

fn count_links(stats: &mut Stats, transport: &mut Transport, loads: &[ConnectionLoad]) {
    for load in loads {
        // A connection through a multiplexer is `Auto` until it learns its link.
        let link = transport.peer(load.id).map(|peer| peer.link);
        let Some(link) = link.filter(|&link| link != LinkKind::Auto) else { continue };
        let counts = match load.is_serving {
            true => &mut stats.server_connections_by_link,
            false => &mut stats.client_connections_by_link,
        };
        match counts.get_mut(link.name()) {
            Some(count) => *count += 1,
            None => _ = counts.insert(link.name().into(), 1),
        }
    }
}

fn busiest_connections(
    transport: &mut Transport,
    mut loads: Vec<ConnectionLoad>,
) -> Vec<ConnectionStats> {
    if loads.len() > MAX_LISTED_CONNECTIONS {
        loads.select_nth_unstable_by(MAX_LISTED_CONNECTIONS, |a, b| b.cmp(a));
        loads.truncate(MAX_LISTED_CONNECTIONS);
    }
    let describe = |load: ConnectionLoad| {
        let peer = transport.peer(load.id)?;
        Some(ConnectionStats {
            peer: peer.address.to_string(),
            link: peer.link,
            is_serving: load.is_serving,
            live_calls: load.live_calls.into(),
            waiting_calls: load.waiting_calls.into(),
            allowance: load.allowance.into(),
            credit: load.credit.into(),
            granted_bytes: load.granted_bytes,
        })
    };
    loads.into_iter().filter_map(describe).collect()
}
