//! Passes what the protocol knows of calls and connections to the statistics.

use std::sync::Arc;

use tonic::Code;

use super::place::{Place, PortId, RemoteId};
use super::route::Route;
use super::state::State;
use crate::protocol::{Standing, Visit};
use crate::stats::{ALWAYS_COUNTED, ConnectionStats, EndedCall, MAX_LISTED_CONNECTIONS};
use crate::units::Time;

/// Who is at the other end of a connection.
#[derive(Default)]
pub(super) struct Nameplate {
    pub(super) address: Arc<str>,
    pub(super) admitted: Time,
    /// The server's entry, if this end calls.
    pub(super) remote: Option<RemoteId>,
}

impl State {
    /// Counts a client's call that ends now. It must not have been released.
    #[inline]
    pub(super) fn count_call(&mut self, call: Place, row: usize, started: Time, succeeded: bool) {
        self.client_stats.record(row, self.now.since(started), succeeded);
        let is_slow = self.now >= started + ALWAYS_COUNTED;
        if is_slow || !succeeded || self.ports[call.port].protocol.is_timed(call.key) {
            self.count_stages(call, row, started, succeeded);
        }
    }

    /// The same for a server's call.
    #[inline]
    pub(super) fn count_visit(
        &mut self,
        call: Place,
        route: &Route,
        visit: &Visit,
        outcome: Option<Code>,
    ) {
        let row = route.record(&mut self.server_stats, self.now.since(visit.arrived), outcome);
        let (protocol, succeeded) =
            (&mut self.ports[call.port].protocol, outcome == Some(Code::Ok));
        // A reply that was written has had its visit noted, if that was worth it.
        if !succeeded || protocol.is_timed(call.key) {
            protocol.note_visit(self.now, call.key, *visit);
            self.count_stages(call, row, visit.arrived, succeeded);
        }
    }

    #[cold]
    fn count_stages(&mut self, call: Place, row: usize, started: Time, succeeded: bool) {
        let (port, latency) = (&mut self.ports[call.port], self.now.since(started));
        let split = port.protocol.split(self.now, call.key, latency);
        let is_served = port.protocol.is_replying(call.key);
        let nameplate = port.berths.get_mut(split.connection).map(|it| &it.nameplate);
        let ended = EndedCall {
            at: self.now,
            latency,
            succeeded,
            stages: [Some(split.quota), split.wire, split.queue, split.handler],
            weight: split.weight,
            peer: nameplate.filter(|it| it.admitted <= started).map(|it| &it.address),
            trace_id: split.trace_id,
        };
        let table = if is_served { &mut self.server_stats } else { &mut self.client_stats };
        table.record_stages(row, &ended);
    }

    pub(super) fn busiest_connections(&mut self) -> Vec<ConnectionStats> {
        let ports = self.ports.iter().zip(PortId::all(&self.ports));
        let mut all: Vec<_> = ports
            .flat_map(|(port, at)| port.protocol.standings().map(move |it| (it, at)))
            .collect();
        if all.len() > MAX_LISTED_CONNECTIONS {
            all.select_nth_unstable_by(MAX_LISTED_CONNECTIONS, |a, b| b.cmp(a));
            all.truncate(MAX_LISTED_CONNECTIONS);
        }
        let describe = |(standing, port): (Standing, PortId)| {
            let berth = self.ports[port].berths.get_mut(standing.id)?;
            let link = match (&berth.serving, berth.nameplate.remote) {
                (Some(serving), _) => serving.peer.link,
                (None, remote) => self.remotes.entries.get(remote?)?.choice.kind()?,
            };
            Some(ConnectionStats {
                peer: berth.nameplate.address.to_string(),
                link,
                is_serving: standing.is_serving,
                live_calls: standing.live_calls.into(),
                waiting_calls: standing.waiting_calls.into(),
                allowance: standing.allowance.into(),
                credit: standing.credit.into(),
                granted_bytes: standing.granted_bytes,
            })
        };
        let mut busiest = all.into_iter().filter_map(describe).collect();
        ConnectionStats::keep_busiest(&mut busiest);
        busiest
    }
}
