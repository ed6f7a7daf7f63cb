//! Receives large items. It decides who may send the next chunk, or whose loan is read next, within
//! the posted buffers, the controller's answers and this protocol's part of its port.

use std::collections::VecDeque;
use std::time::Duration;

use super::borrower::{Borrower, Fetch, MAX_READS};
use super::calls::Calls;
use super::connection::{Connection, ProbeStep};
use super::connections::Connections;
use super::error::{CloseReason, ResetCause, Violation};
use super::event::Event;
use super::grants::{IssuedGrant, MAX_HELD_GRANTS};
use super::io::{Inbound, Wire};
use super::reassembly::{Order, Passage, Reassembly, TransferKey};
use super::wire::{CallId, ChunkHeader, Control, LoanSlot, PROBE_BYTES, Terms};
use crate::congestion::{Arrival, Demand, Grant, Lease, Receiver};
use crate::link::Unread;
use crate::units::{ConnectionId, Lane, Time};

/// One grant in this many goes to the oldest item, so that no stream of shorter ones starves it.
const OLDEST_SHARE: u32 = 16;
/// Nothing tells a protocol when another frees memory, so it looks this often while it needs some.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct Grantor {
    controller: Box<dyn Receiver>,
    lease: Option<Lease>,
    progress_timeout: Duration,
    slots_per_connection: u32,
    /// Buffers that the link has posted, and how many of them are granted.
    capacity: u32,
    outstanding: u32,
    granted_bytes: u64,
    issued: u32,
    /// Connections whose probe is waiting for a buffer.
    probes: VecDeque<ConnectionId>,
    /// Something has happened that could allow another grant.
    due: bool,
    /// When the controller or the port is to be asked again.
    resume: Option<Time>,
    /// When to look again for memory that other protocols hold.
    retry: Option<Time>,
}

impl Grantor {
    pub(super) fn new(
        controller: Box<dyn Receiver>,
        slots_per_connection: u32,
        progress_timeout: Duration,
    ) -> Self {
        Self {
            controller,
            lease: None,
            progress_timeout,
            slots_per_connection,
            capacity: 0,
            outstanding: 0,
            granted_bytes: 0,
            issued: 0,
            probes: VecDeque::new(),
            due: false,
            resume: None,
            retry: None,
        }
    }

    pub(super) fn set_lease(&mut self, lease: Lease) {
        self.lease = Some(lease);
    }

    pub(super) fn outstanding(&self) -> u32 {
        self.outstanding
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn granted_bytes(&self) -> u64 {
        self.granted_bytes
    }

    /// How many buffers it could use, if that is more than it has.
    #[inline]
    pub(super) fn wanted_slots(&self, reassembly: &Reassembly) -> Option<u32> {
        // Reads need no buffers, and are better off with the memory that those would pin.
        let senders = if reassembly.has_used_chunks() { reassembly.senders() } else { 0 };
        Some((2 * self.slots_per_connection * senders).max(2)).filter(|&it| it > self.capacity)
    }

    pub(super) fn set_capacity(&mut self, slots: u32) {
        self.due |= slots > self.capacity;
        self.capacity = slots;
    }

    /// The active senders of the whole port, of which this protocol has `own`.
    #[inline]
    pub(super) fn fan_in(&mut self, own: u32) -> u32 {
        self.lease.as_mut().map_or(own, |lease| lease.active_senders(own))
    }

    /// How many short packets of data the controller allows each sender.
    #[inline]
    pub(super) fn allowance(&mut self, now: Time, active_senders: u32) -> u32 {
        let fan_in = self.fan_in(active_senders);
        self.controller.allowance(now, fan_in)
    }

    /// Shows data to the controller's receiving half, and notes it for the sender's.
    #[inline]
    pub(super) fn on_arrival(
        &mut self,
        now: Time,
        connection: &mut Connection,
        packet: &Inbound<'_>,
        bytes: usize,
        rtt: Option<Duration>,
    ) {
        let Inbound { connection: id, lane, marked, backlog_bytes, .. } = *packet;
        let arrival = Arrival {
            connection: id,
            lane,
            bytes: bytes as u64,
            rtt,
            marked,
            backlog_bytes,
            is_read: false,
        };
        connection.reporter.on_data(&arrival, self.controller.on_arrival(now, &arrival));
        self.due = true;
    }

    pub(super) fn grant_probe(&mut self, id: ConnectionId) {
        self.probes.push_back(id);
        self.due = true;
    }

    /// Takes back the quota of a connection that can fill no more buffers.
    pub(super) fn on_released(&mut self, id: ConnectionId, connection: &Connection) {
        self.probes.retain(|&probing| probing != id);
        self.outstanding -= connection.issued_grants.len();
        self.granted_bytes -= connection.granted_bytes;
        self.due = true;
        self.controller.on_close(id);
    }

    pub(super) fn next_pacing(&self) -> Option<Time> {
        self.resume
    }

    pub(super) fn next_retry(&self) -> Option<Time> {
        self.retry
    }

    #[inline]
    pub(super) fn handle_timeout(&mut self, now: Time) {
        for timer in [&mut self.resume, &mut self.retry] {
            if timer.take_if(|time| *time <= now).is_some() {
                self.due = true;
            }
        }
    }

    /// Whether `issue_grants` has anything to do.
    #[inline]
    pub(super) fn is_due(&self, reassembly: &Reassembly) -> bool {
        (self.due || reassembly.has_news)
            && (reassembly.needs_grants()
                || !self.probes.is_empty()
                || self.retry.is_none() && reassembly.has_waiters()
                || self.lease.as_ref().is_some_and(|lease| lease.is_stale(reassembly.senders())))
    }

    /// Makes `is_due` cheap again, once it has found nothing to do.
    #[inline]
    pub(super) fn rest(&mut self, reassembly: &mut Reassembly) {
        (self.due, reassembly.has_news) = (false, false);
    }

    pub(super) fn issue_grants(
        &mut self,
        now: Time,
        reassembly: &mut Reassembly,
        connections: &mut Connections,
    ) {
        if self.retry.is_none() && reassembly.retry_waiters() {
            self.retry = Some(now + RETRY_INTERVAL);
        }
        self.resume = None;
        let own = reassembly.senders();
        let senders = self.lease.as_mut().map_or(own, |lease| lease.bulk_senders(own));
        while let Some((id, key)) = reassembly.next_to_borrow() {
            connections.touch(id).borrower.get_or_insert_default().enqueue(key);
        }
        while self.outstanding < self.capacity {
            if let Some(id) = self.probes.pop_front() {
                if connections[id].close_reason().is_none() {
                    let grant = IssuedGrant {
                        call: CallId::PROBE,
                        transfer: None,
                        bytes: PROBE_BYTES as u32,
                        issued: now,
                    };
                    self.issue_grant(connections.touch(id), grant, 0);
                }
                continue;
            }
            let Some((key, bytes)) = self.choose(now, senders, reassembly, connections) else {
                return;
            };
            let (origin, passage) = reassembly.grant(key, bytes);
            self.issued = self.issued.wrapping_add(1);
            self.lease.iter_mut().for_each(|lease| lease.spend(bytes));
            let connection = connections.touch(origin.connection);
            if let Passage::Reads(slot) = passage {
                connection.borrower.as_mut().expect("it has a loan").issue_read(now, slot, bytes);
                connection.granted_bytes += bytes as u64;
                self.granted_bytes += bytes as u64;
            } else {
                let grant = IssuedGrant {
                    call: origin.call,
                    transfer: Some(key),
                    bytes: bytes as u32,
                    issued: now,
                };
                self.issue_grant(connection, grant, origin.sequence);
            }
        }
    }

    /// The transfer that gets the next grant or read, and the size of that.
    fn choose(
        &mut self,
        now: Time,
        senders: u32,
        reassembly: &Reassembly,
        connections: &Connections,
    ) -> Option<(TransferKey, usize)> {
        let order = match self.issued % OLDEST_SHARE {
            0 => Order::OldestFirst,
            _ => Order::ShortestFirst,
        };
        // No peer gets more than half, so one that stalls cannot stop the others.
        let slots_per_peer =
            self.slots_per_connection.min(self.capacity.div_ceil(2)).min(MAX_HELD_GRANTS as u32);
        let mut position = None;
        loop {
            let (rank, key) = reassembly.next_needing_grant(order, position)?;
            position = Some(rank);
            let transfer = reassembly.get(key)?;
            let connection = &connections[transfer.origin.connection];
            let (has_room, largest) = match transfer.passage {
                Passage::Reads(_) => {
                    let reads = connection.borrower.as_deref().map_or(0, Borrower::reads);
                    (reads < MAX_READS, connection.max_read_bytes())
                }
                _ => {
                    (connection.issued_grants.len() < slots_per_peer, connection.max_chunk_bytes())
                }
            };
            if !has_room {
                continue;
            }
            let most = transfer.ungranted.min(largest);
            let demand = Demand {
                connection: transfer.origin.connection,
                bytes: most as u64,
                granted_bytes: self.granted_bytes,
                connection_granted_bytes: connection.granted_bytes,
                senders,
            };
            let peers = || reassembly.sending_peers();
            let busy =
                self.lease.as_mut().and_then(|it| it.busy_until(now, self.granted_bytes, peers));
            match busy.map_or_else(|| self.controller.poll_grant(now, &demand), Grant::At) {
                Grant::Now(bytes) => return Some((key, bytes.clamp(1, most as u64) as usize)),
                Grant::Later if self.granted_bytes == 0 => return Some((key, most)),
                Grant::Later => {}
                Grant::At(time) => {
                    self.resume = Some(time);
                    return None;
                }
            }
        }
    }

    fn issue_grant(&mut self, connection: &mut Connection, grant: IssuedGrant, sequence: u16) {
        connection.issued_grants.push(grant);
        connection.granted_bytes += u64::from(grant.bytes);
        connection.push_control(Control::Grant { call: grant.call, sequence, bytes: grant.bytes });
        self.granted_bytes += u64::from(grant.bytes);
        self.outstanding += 1;
    }

    /// Takes in a packet of the bulk lane: a header in `packet`, and the `chunk` that follows it.
    pub(super) fn handle_chunk(
        &mut self,
        now: Time,
        calls: &mut Calls,
        connections: &mut Connections,
        packet: &Inbound<'_>,
        chunk: &dyn Unread,
    ) -> Result<(), Violation> {
        let (size, connection) = (chunk.len(), &mut connections[packet.connection]);
        let grant = connection.issued_grants.pop().ok_or(Violation::QuotaExceeded)?;
        connection.granted_bytes -= u64::from(grant.bytes);
        self.granted_bytes -= u64::from(grant.bytes);
        self.outstanding -= 1;
        self.due = true;

        let header = ChunkHeader::decode(&mut &*packet.bytes)?;
        if header.call != grant.call || size > grant.bytes as usize {
            return Err(Violation::BadChunk);
        }
        connection.reporter.on_stamp(now, header.stamp, header.urgent);
        self.on_arrival(
            now,
            connection,
            packet,
            size,
            now.since(grant.issued).checked_sub(header.hold),
        );
        let Some(key) = grant.transfer else {
            if size != PROBE_BYTES {
                return Err(Violation::BadChunk);
            } else if connection.advance_probes(ProbeStep::BulkArrived)? {
                calls.events.push_back(Event::Ready(packet.connection));
            }
            return Ok(());
        };
        let transfer = calls.reassembly.get(key);
        connection.issued_grants.on_chunk(
            now,
            size,
            transfer.is_none() || size == grant.bytes as usize,
        );
        let Some(transfer) = transfer else { return Ok(()) };
        let in_order = header.sequence == transfer.origin.sequence
            && header.offset as usize == transfer.buffer.len();
        if !in_order && size > 0 {
            return Err(Violation::BadChunk);
        }
        let call = transfer.origin.key;
        match calls.reassembly.append(key, grant.bytes as usize, chunk) {
            Ok(false) => {}
            Ok(true) => calls.on_whole(connections, call),
            Err(_) => calls.reset(connections, call, ResetCause::Overloaded),
        }
        Ok(())
    }

    /// Releases the loans of cancelled calls, asks for new ones, and starts the granted reads.
    pub(super) fn borrow(
        &self,
        now: Time,
        id: ConnectionId,
        calls: &mut Calls,
        connections: &mut Connections,
        wire: &mut dyn Wire,
    ) {
        let Some(borrower) = &mut connections[id].borrower else { return };
        if borrower.forget_cancelled(&calls.reassembly) {
            LoanSlot::all().for_each(|slot| release_if_done(id, slot, calls, connections));
        }
        let (due, connection) = (now + self.progress_timeout, &mut connections[id]);
        while let Some(borrower) = &mut connection.borrower {
            let prepare = |size, can_wait| wire.lending()?.prepare(id, size, can_wait);
            match borrower.fetch_next(due, &calls.reassembly, prepare) {
                Some(Fetch::Borrow(request)) => connection.push_control(request),
                Some(Fetch::InChunks(key)) => fetch_in_chunks(calls, key),
                None => {
                    return wire.lending().into_iter().for_each(|it| borrower.start_reads(id, it));
                }
            }
        }
    }

    /// The peer has answered a request for a loan, with no `terms` if it refuses.
    pub(super) fn handle_loan(
        &self,
        now: Time,
        id: ConnectionId,
        calls: &mut Calls,
        connections: &mut Connections,
        (slot, terms): (LoanSlot, Option<Terms>),
    ) -> Result<(), Violation> {
        let borrower = connections[id].borrower.get_or_insert_default();
        let key = borrower.on_loan(now, slot, terms, self.progress_timeout)?;
        if terms.is_none() {
            fetch_in_chunks(calls, key);
        } else if calls.reassembly.get(key).is_some() {
            calls.reassembly.fetch_by(key, Passage::Reads(slot));
        }
        release_if_done(id, slot, calls, connections);
        Ok(())
    }

    /// The connection's oldest read has finished.
    pub(super) fn handle_fetched(
        &mut self,
        now: Time,
        id: ConnectionId,
        calls: &mut Calls,
        connections: &mut Connections,
    ) {
        let connection = &mut connections[id];
        let read = connection.borrower.as_deref_mut().and_then(Borrower::finish_read);
        let Some((slot, bytes, issued)) = read else { return };
        let (bytes, rtt) = (bytes as u64, Some(now.since(issued)));
        connection.granted_bytes -= bytes;
        self.granted_bytes -= bytes;
        self.due = true;
        // A read waits in no inbound queue, and its lender has no pace to be told about.
        let (lane, marked, backlog_bytes) = (Lane::Bulk, false, 0);
        let arrival =
            Arrival { connection: id, lane, bytes, rtt, marked, backlog_bytes, is_read: true };
        self.controller.on_arrival(now, &arrival);
        release_if_done(id, slot, calls, connections);
    }

    /// Gives back the loans that are taking too long. Fails if either end's peer sits on one.
    pub(super) fn review_loans(
        &self,
        now: Time,
        id: ConnectionId,
        calls: &mut Calls,
        connections: &mut Connections,
    ) -> Result<(), CloseReason> {
        match &connections[id].lender {
            Some(lender) if lender.is_overdue(now, self.progress_timeout) => {
                return Err(CloseReason::Stalled("a loan"));
            }
            Some(lender) if lender.has_work() => _ = connections.touch(id),
            _ => {}
        }
        let Some(borrower) = &mut connections[id].borrower else { return Ok(()) };
        if borrower.is_overdue(now, self.progress_timeout) {
            return Err(CloseReason::Stalled("an attachment"));
        }
        borrower.expire(now, &mut calls.reassembly);
        LoanSlot::all().for_each(|slot| release_if_done(id, slot, calls, connections));
        Ok(())
    }
}

/// Has an attachment that cannot be read from a loan come as chunks, if it is still wanted.
fn fetch_in_chunks(calls: &mut Calls, key: TransferKey) {
    if calls.reassembly.get(key).is_some() {
        calls.reassembly.fetch_by(key, Passage::Chunks);
        calls.attachments.copied += 1;
    }
}

/// Releases a loan once no read of it is unfinished, and no more are to come.
fn release_if_done(
    id: ConnectionId,
    slot: LoanSlot,
    calls: &mut Calls,
    connections: &mut Connections,
) {
    let Some(borrower) = &mut connections[id].borrower else { return };
    let Some((key, bytes)) = borrower.end_if_done(slot, &calls.reassembly) else { return };
    // This precedes the call's end, so that its lender has done with it before its slot is reused.
    connections.send_control(id, Control::Release { slot, was_read: bytes.is_some() });
    let Some(bytes) = bytes else { return fetch_in_chunks(calls, key) };
    calls.attachments.direct += 1;
    let call = calls.reassembly.land(key, bytes);
    calls.on_whole(connections, call);
}
