//! All that an endpoint's lock protects.

use std::collections::VecDeque;
use std::task::Waker;

use bytes::Bytes;

use super::attendance::Attendance;
use super::driver::DriverState;
use super::place::PortId;
use super::port::{Incoming, Port};
use super::remote::Remotes;
use crate::Stats;
use crate::stats::MethodTable;
use crate::units::Time;

const LOOKS_BETWEEN_TURNS: u32 = 48;

/// What must wait until the lock is released, since it can run any code.
#[derive(Default)]
pub(super) struct Deferred {
    pub(super) wakers: Vec<Waker>,
    pub(super) spent: Vec<Bytes>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) ports: Vec<Port>,
    pub(super) remotes: Remotes,
    /// Connections on which this end serves.
    pub(super) serving: usize,
    /// Connections whose probes have yet to cross.
    pub(super) opening: usize,
    /// The latest reading of the clock.
    pub(super) now: Time,
    pub(super) driver: DriverState,
    pub(super) attendance: Attendance,
    pub(super) incoming: VecDeque<Incoming>,
    pub(super) deferred: Deferred,
    pub(super) client_stats: MethodTable,
    /// The row of each method that this process has called, by its identifier.
    pub(super) client_rows: Vec<Option<usize>>,
    pub(super) server_stats: MethodTable,
}

impl State {
    /// Threads read the clock before they take the lock, so their readings can be out of order.
    pub(super) fn advance(&mut self, now: Time) -> Time {
        self.now = self.now.max(now);
        self.now
    }

    /// Polls every link once, and sends what is waiting. Returns whether anything had happened.
    pub(super) fn turn(&mut self, now: Time) -> bool {
        let now = self.advance(now);
        let mut progress = false;
        for port in &mut self.ports {
            if port.protocol.wants_transmit() {
                port.transmit(now);
            }
            progress |= port.receive(now);
            if port.protocol.has_events() {
                port.handle_events(now, &mut self.deferred, &mut self.incoming);
            }
            // With calls to answer, their replies will carry the credit.
            if port.protocol.wants_transmit() && self.incoming.is_empty() {
                port.transmit(now);
                port.handle_events(now, &mut self.deferred, &mut self.incoming);
            }
        }
        progress
    }

    /// Watches the links for a fraction of a microsecond, after a turn that found nothing. A look
    /// costs far less than a turn, with its lock and its reading of the clock, so a packet is
    /// seen sooner.
    pub(super) fn watch_links(&mut self) {
        for _ in 0..LOOKS_BETWEEN_TURNS {
            if self.ports.iter_mut().any(|port| port.link.may_have_news()) {
                return;
            }
        }
    }

    /// Follows whatever a task has done to a port. What is not sent here is left to the driver,
    /// which lets other tasks add to the packet first.
    #[inline]
    pub(super) fn settle(&mut self, port: PortId, transmit: bool) {
        let port = &mut self.ports[port];
        if transmit && port.protocol.wants_transmit() {
            port.transmit(self.now);
        }
        let link_has_work = port.protocol.has_events()
            && port.handle_events(self.now, &mut self.deferred, &mut self.incoming);
        if self.driver.is_running() {
            return;
        }
        let oversleeps =
            port.protocol.next_timeout().is_some_and(|time| self.driver.sleeps_past(time));
        if link_has_work || oversleeps || port.protocol.wants_transmit() {
            self.wake_driver();
        }
    }

    pub(super) fn wake_driver(&mut self) {
        self.deferred.wakers.extend(self.driver.summon());
    }

    #[inline]
    pub(super) fn call_count(&self) -> usize {
        self.ports.iter().map(|port| port.protocol.call_count()).sum()
    }

    pub(super) fn connection_count(&self) -> usize {
        self.ports.iter().map(|port| port.protocol.connection_count()).sum()
    }

    pub(super) fn stats(&mut self, now: Time) -> Stats {
        let mut stats = Stats {
            client: self.client_stats.methods(now),
            server: self.server_stats.methods(now),
            client_by_peer: self.client_stats.peers(),
            server_by_peer: self.server_stats.peers(),
            busiest_connections: self.busiest_connections(),
            connections: self.connection_count() as u64,
            live_calls: self.call_count() as u64,
            ..Stats::default()
        };
        self.remotes.add_to(&mut stats);
        for port in &self.ports {
            let (usage, counters) = (port.link.usage(), port.protocol.counters());
            stats.queue_pairs += usage.queue_pairs;
            stats.pinned_bytes += usage.pinned_bytes;
            stats.buffered_bytes += counters.buffered_bytes as u64;
            stats.lent_slots += counters.lent_slots.into_iter().map(u64::from).sum::<u64>();
            stats.quota_stalls += counters.quota_stalls;
            stats.packets_sent += counters.packets_sent;
            stats.direct_attachments += counters.attachments.direct;
            stats.copied_attachments += counters.attachments.copied;
            stats.open_loans += port.protocol.loan_count() as u64;
            stats.shed_calls += counters.shed_calls;
            stats.unsent_reply_bytes += port.protocol.unsent_reply_bytes() as u64;
        }
        stats
    }
}
