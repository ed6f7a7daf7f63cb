//! A multiplexer's trunks through one port: two queue pairs to each host, for all its processes.
//!
//! Packets are sent from the processes' own memory. A short one lands in a ring of the process that
//! it is for, or failing that in the port's inbox. A bulk one lands in the buffer that was posted for
//! it. No peer is given a key to read anything, and a key to write opens one ring to one trunk.

mod buffers;
mod factory;
#[cfg(test)]
mod on_device;
mod pinning;
mod queues;
mod writer;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::buffers::{Inbox, Slots};
use self::factory::{CONTROL_ENTRIES, SEND_DEPTH};
pub(crate) use self::factory::{Factory, Pairs, threads_within_memlock};
pub(crate) use self::pinning::{Budget, Pinned, Pinner, Purpose};
use self::queues::{Hold, Phase, Queues};
use self::writer::{LaneWriter, Outlet};
use super::sys::{AsyncEvent, Chain, RETRIES, Segment};
use super::tracker::{Completion, Fault, Work};
use super::{Devices, Route, VerbsError, VerbsOptions, memlock};
use crate::link::Unread;
use crate::link::blocking::BlockingTasks;
use crate::link::shm::Span;
use crate::link::trunk::{Arrived, Events, LocalKey, PACKET_BYTES, RemoteSlot, TAG_LIMIT, TrunkId};
use crate::units::{Lane, Rate, Time};

/// Below this many short packets in flight, no process can be waiting for its slots to come back.
const UNHURRIED_PACKETS: usize = 16;
/// An idle trunk sends an empty packet this often. That finds a dead path, and lets its peer tell
/// which slots of its inbox are lost.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A send that has asked for no completion takes two rounds of maintenance to be nudged.
const MIN_SEND_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_TIME: Duration = Duration::from_millis(20);

pub(crate) struct Port {
    // Fields drop in order: queues before their buffers.
    trunks: Vec<Option<Queues>>,
    inbox: Option<Inbox>,
    outlets: [Outlet; 2],
    /// For bulk packets that cannot land in place.
    bulk_buffers: Slots,
    factory: Arc<Factory>,
    rate: Rate,
    by_number: FxHashMap<u32, (TrunkId, Lane)>,
    chain: Chain,
    /// Whether the last notification that was asked for is to come only with a solicited packet.
    armed: Option<bool>,
    /// When it next looks for slots of the inbox that have been lost.
    next_recovery: Time,
    failure: Option<String>,
}

impl Port {
    /// Opens one of the ports that share a budget among `threads`. Blocks.
    pub(crate) fn open(
        route: &Route,
        options: &VerbsOptions,
        (budget, threads): (&Arc<Budget>, usize),
    ) -> Result<Self, VerbsError> {
        let factory = Arc::new(Factory::open(route, options, (budget, threads))?);
        let (sizes, memory) = (factory.sizes, (&factory.pinner.domain, route.node));
        let explain = |error| memlock::explain(error, 0);
        let slots = |lane: Lane| {
            Slots::new(memory, lane, sizes.staging_slots[lane.index()]).map_err(explain)
        };
        let inbox = factory.shared_queue.as_ref().map(|_| Inbox::new(memory, sizes.receive_slots));
        let mut this = Self {
            trunks: Vec::new(),
            inbox: inbox.transpose().map_err(explain)?,
            outlets: [slots(Lane::Short)?, slots(Lane::Bulk)?].map(Outlet::new),
            bulk_buffers: slots(Lane::Bulk)?,
            factory,
            rate: route.rate,
            by_number: FxHashMap::default(),
            chain: Chain::default(),
            armed: None,
            next_recovery: Time::ZERO,
            failure: None,
        };
        this.post_receives().map(|()| this)
    }

    pub(crate) fn factory(&self) -> &Arc<Factory> {
        &self.factory
    }

    pub(crate) fn pinner(&self) -> &Pinner {
        &self.factory.pinner
    }

    pub(crate) fn rate(&self) -> Rate {
        self.rate
    }

    /// Becomes readable after [`arm`](Self::arm).
    pub(crate) fn notifications(&self) -> BorrowedFd<'_> {
        self.factory.completions.as_fd()
    }

    pub(crate) fn queue_pairs(&self) -> usize {
        self.by_number.len()
    }

    /// Whether it has failed as a whole, and will never carry another trunk.
    pub(crate) fn is_broken(&self) -> bool {
        self.failure.is_some()
    }

    pub(crate) fn can_take(&self, pairs: &Pairs) -> bool {
        !self.is_broken() && Arc::ptr_eq(&pairs.factory, &self.factory)
    }

    pub(crate) fn insert(&mut self, trunk: TrunkId, pairs: Pairs, now: Time) {
        self.by_number
            .extend(pairs.address.numbers.into_iter().zip(Lane::BOTH.map(|it| (trunk, it))));
        self.trunks.resize_with(self.trunks.len().max(trunk.index() + 1), || None);
        let queues = Queues::new(pairs, now);
        self.trunks[trunk.index()] = Some(queues);
    }

    /// From now on it reports nothing for the trunk except one [`Events::closed`].
    pub(crate) fn close(&mut self, trunk: TrunkId, blocking_tasks: &BlockingTasks) {
        let queues = queues_of(&mut self.trunks, trunk);
        let pairs = queues.pairs.pairs.clone();
        let halt = move || pairs.iter().for_each(|pair| _ = pair.halt());
        queues.phase = Phase::Halting(blocking_tasks.start(halt));
    }

    /// Opens a ring to a trunk's peer, and returns its first slot. Packets that are sent afterwards may
    /// tell the peer of that.
    ///
    /// Returns `None` if the send queue is too full. The trunk then takes no short packets until the
    /// queue has emptied, which [`Events::drained`] reports.
    pub(crate) fn bind(
        &mut self,
        trunk: TrunkId,
        ring: &Pinned,
    ) -> Result<Option<RemoteSlot>, String> {
        let most_ahead = match self.factory.abilities.binds_alone {
            true => 0,
            false => SEND_DEPTH[0] - CONTROL_ENTRIES,
        };
        let queues = queues_of(&mut self.trunks, trunk);
        let Queues { pairs, sends: [sends, _], last_bind, is_draining, .. } = queues;
        if sends.len() > most_ahead {
            *is_draining = true;
            // Only a completion shows that a send has finished.
            if sends.unsignalled > 0 && sends.len() < SEND_DEPTH[0] {
                self.writer(trunk, Lane::Short).nudge()?;
            }
            return Ok(None);
        }
        let (bind, loan) = ring.binding(&pairs.pairs);
        let work = Work::OneSided { sequence: *last_bind.insert(sends.push(Hold::Nothing)) };
        // SAFETY: the window opens only shared memory, which anything may write at any time.
        unsafe { pairs.pairs[0].post_one_sided(&[(work, bind)]) }.map_err(|it| it.to_string())?;
        Ok(Some(RemoteSlot { address: loan.address, key: loan.key() }))
    }

    #[inline(always)]
    pub(crate) fn writer(&mut self, trunk: TrunkId, lane: Lane) -> LaneWriter<'_> {
        let (queues, outlet) =
            (queues_of(&mut self.trunks, trunk), &mut self.outlets[lane.index()]);
        LaneWriter::new(queues, lane, outlet, &mut self.chain)
    }

    /// Posts the buffer for one more bulk packet: pinned memory if some is given, or else a slot.
    /// Returns false if there is none to spare.
    pub(crate) fn expect(
        &mut self,
        trunk: TrunkId,
        into: Option<(Span<'_>, LocalKey)>,
    ) -> Result<bool, String> {
        let Queues { pairs, bulk_receives, .. } = queues_of(&mut self.trunks, trunk);
        let (segment, hold) = match into {
            Some((span, LocalKey(key))) => {
                (Segment { start: span.start(), length: span.len() as u32, key }, Hold::Nothing)
            }
            None if self.bulk_buffers.has_one_for(bulk_receives.slots()) => {
                let slot = self.bulk_buffers.take();
                (self.bulk_buffers.whole(slot), Hold::Slot(slot))
            }
            None => return Ok(false),
        };
        bulk_receives.push(hold);
        let buffer = (Work::Receive { lane: Lane::Bulk, slot: 0 }, segment);
        // SAFETY: a slot is held until it completes. Anything may write shared memory at any time.
        let posted = unsafe { pairs.pairs[1].post_receives(&mut self.chain, [buffer].into_iter()) };
        posted.map(|()| true).map_err(|error| error.to_string())
    }

    /// Whether a window has yet to be bound on a trunk. Freeing it would fail the trunk.
    pub(crate) fn is_binding(&self, trunk: TrunkId) -> bool {
        let queues = self.trunks.get(trunk.index()).and_then(Option::as_ref);
        queues.is_some_and(|it| it.last_bind.is_some_and(|bind| !it.sends[0].has_finished(bind)))
    }

    /// Reports a batch of completions, and returns whether there were any.
    #[inline]
    pub(crate) fn poll(&mut self, events: &mut impl Events) -> bool {
        let completions = self.factory.completions.clone();
        let polled = completions.poll_each(|it, is_write| self.complete(it, is_write, events));
        match polled.and_then(|count| self.post_receives().map(|()| count)) {
            Ok(count) => count > 0,
            Err(error) => self.fail(error.to_string(), events),
        }
    }

    #[inline]
    fn post_receives(&mut self) -> Result<(), VerbsError> {
        match (&mut self.inbox, &self.factory.shared_queue) {
            // SAFETY: a slot is read only between its completion and the next call of this.
            (Some(inbox), Some(queue)) if inbox.has_unposted() => unsafe {
                queue.post(&mut self.chain, inbox.post())
            },
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion, is_write: bool, events: &mut impl Events) {
        let owner = self.by_number.get(&completion.queue_pair).copied();
        let Some((trunk, lane)) = owner else {
            // The peer of queue pairs that were never added may have sent something.
            if let (Work::Receive { lane: Lane::Short, slot }, Some(inbox)) =
                (completion.work, &mut self.inbox)
            {
                inbox.complete(slot);
            }
            return;
        };
        let outcome = match completion.work {
            Work::Receive { lane: Lane::Short, slot } => {
                self.on_packet(trunk, (slot, is_write), completion, events)
            }
            _ if !queues_of(&mut self.trunks, trunk).is_open() => Ok(()),
            Work::Receive { .. } => {
                completion.outcome.and_then(|it| self.on_bulk(trunk, it, events))
            }
            Work::Send { sequence } | Work::OneSided { sequence } => {
                completion.outcome.map(|_| self.on_sent(trunk, lane, sequence, events))
            }
        };
        if let Err(fault) = outcome {
            report(events, trunk, &fault);
        }
    }

    #[inline(always)]
    fn on_packet(
        &mut self,
        trunk: TrunkId,
        (slot, is_write): (u32, bool),
        completion: Completion,
        events: &mut impl Events,
    ) -> Result<(), Fault> {
        let queues = queues_of(&mut self.trunks, trunk);
        let is_open = queues.is_open();
        let inbox = self.inbox.as_mut().or(queues.pairs.inbox.as_mut()).expect("it has one");
        queues.turn = inbox.complete(slot);
        if !is_open {
            return Ok(());
        }
        match (completion.immediate, completion.outcome? as usize) {
            // A nudge.
            (None, _) => {}
            (Some(run), _) if is_write => {
                events.written(trunk, run % TAG_LIMIT, run / TAG_LIMIT + 1)
            }
            (Some(_), length) if length > PACKET_BYTES[0] => return Err(Fault::InvalidLength),
            (Some(tag), length) => {
                // SAFETY: the slot has completed, and is posted again only after this call.
                let packet = unsafe { inbox.slots.packet(slot, length) };
                events.packet(trunk, tag, packet);
            }
        }
        if let Some(inbox) = &mut queues.pairs.inbox {
            // SAFETY: the slot has been read, and outlives its queue pair.
            let posted =
                unsafe { queues.pairs.pairs[0].post_receives(&mut self.chain, inbox.post()) };
            posted.unwrap_or_else(|error| report(events, trunk, &error));
        }
        Ok(())
    }

    #[inline(never)]
    fn on_bulk(
        &mut self,
        trunk: TrunkId,
        length: u32,
        events: &mut impl Events,
    ) -> Result<(), Fault> {
        let length = length as usize;
        let hold = queues_of(&mut self.trunks, trunk).bulk_receives.pop_through(u64::MAX);
        let Some(Hold::Slot(slot)) = hold else {
            events.fetched(trunk, Arrived::InPlace(length));
            return Ok(());
        };
        self.bulk_buffers.put(slot);
        if length > PACKET_BYTES[1] {
            return Err(Fault::InvalidLength);
        }
        // SAFETY: the slot has completed, and cannot be taken again during this call.
        events.fetched(trunk, Arrived::Bytes(unsafe { self.bulk_buffers.packet(slot, length) }));
        Ok(())
    }

    #[inline(never)]
    fn on_sent(&mut self, trunk: TrunkId, lane: Lane, last: u64, events: &mut impl Events) {
        let queues = queues_of(&mut self.trunks, trunk);
        let (sends, outlet) = (&mut queues.sends[lane.index()], &mut self.outlets[lane.index()]);
        while let Some(hold) = sends.pop_through(last) {
            match hold {
                Hold::Nothing => {}
                Hold::Slot(slot) => outlet.staging.put(slot),
                Hold::Payload(receipt) => {
                    outlet.in_place -= 1;
                    events.sent(trunk, lane, receipt);
                }
            }
        }
        if queues.is_draining && queues.sends[0].len() == 0 {
            queues.is_draining = false;
            events.drained();
        }
    }

    /// Asks for a notification, after which it must be polled once more before sleeping. Sends that
    /// complete raise none, unless something may be waiting for them, as it is if it `has_backlog`.
    pub(crate) fn arm(&mut self, has_backlog: bool, events: &mut impl Events) {
        let is_hurried = has_backlog
            || self.outlets[0].in_place >= UNHURRIED_PACKETS
            || self.outlets[1].in_place > 0;
        if self.armed.is_none_or(|solicited_only| solicited_only && is_hurried) {
            self.armed = Some(!is_hurried);
            if let Err(error) = self.factory.completions.arm(!is_hurried) {
                self.fail(error.to_string(), events);
            }
        }
    }

    /// Follows each time that [`notifications`](Self::notifications) has become readable.
    pub(crate) fn take_notifications(&mut self, events: &mut impl Events) {
        self.armed = None;
        if let Err(error) = self.factory.completions.take_notifications() {
            self.fail(error.to_string(), events);
        }
    }

    /// Returns whether it had been working until now.
    #[cold]
    fn fail(&mut self, cause: String, events: &mut impl Events) -> bool {
        Devices::forget();
        let trunks = self.by_number.values().filter(|_| self.failure.is_none());
        trunks.for_each(|&(trunk, _)| events.failed(trunk, cause.clone()));
        self.failure.replace(cause).is_none()
    }

    /// Looks after stalls and closing trunks. Called about ten times a second while it has work.
    pub(crate) fn maintain(
        &mut self,
        now: Time,
        blocking_tasks: &BlockingTasks,
        events: &mut impl Events,
    ) {
        let mut news = Vec::new();
        if let Err(error) = self.factory.device.take_events(&mut news) {
            self.fail(error.to_string(), events);
        }
        for event in news {
            match event {
                AsyncEvent::Fatal { cause } => _ = self.fail(cause.into(), events),
                AsyncEvent::QueuePairFailed { number, cause } => {
                    self.by_number.get(&number).inspect(|it| events.failed(it.0, cause.into()));
                }
                AsyncEvent::Port { .. } | AsyncEvent::Changed => Devices::forget(),
                AsyncEvent::LastReceive { .. } => {}
            }
        }
        for index in 0..self.trunks.len() {
            let (trunk, Some(queues)) = (TrunkId(index as u32), &mut self.trunks[index]) else {
                continue;
            };
            match &queues.phase {
                Phase::Open => self.check(trunk, now).unwrap_or_else(|it| events.failed(trunk, it)),
                Phase::Halting(task) if task.take().is_some() => {
                    queues.phase = Phase::Draining(now + DRAIN_TIME);
                }
                Phase::Draining(until) if now >= *until => {
                    self.remove(trunk, blocking_tasks, events);
                    events.closed(trunk);
                }
                _ => {}
            }
        }
        // Queue pairs that are being made or destroyed could hold a slot, and have no turn here.
        if let Some(inbox) = &mut self.inbox
            && now >= self.next_recovery
            && 2 * self.factory.trunk_count() == self.by_number.len()
        {
            self.next_recovery = now + HEARTBEAT;
            inbox.recover(self.trunks.iter().flatten().map(|it| it.turn).min().unwrap_or(0));
        }
    }

    /// Fails a trunk that has stalled for longer than its NIC retries, and nudges one that may have
    /// lost its last packet. The peer's NIC then sees the gap, and asks for what it lacks.
    fn check(&mut self, trunk: TrunkId, now: Time) -> Result<(), String> {
        let queues = queues_of(&mut self.trunks, trunk);
        let [short, bulk] = queues.sends.each_mut().map(|it| it.stalled_for(now));
        let send_timeout = self.factory.terms.ack_timeout.saturating_mul(u32::from(RETRIES) + 1);
        let send_timeout = send_timeout.max(MIN_SEND_TIMEOUT);
        if short.max(bulk).max(queues.bulk_receives.stalled_for(now)) > send_timeout {
            return Err(format!("the peer's device has not answered for {send_timeout:.1?}"));
        }
        let sends = &queues.sends[0];
        // Nudges for one stall come at doubling intervals.
        let interval = if short.is_zero() { HEARTBEAT } else { short / 2 };
        if now.since(queues.nudged_at) < interval || sends.len() >= SEND_DEPTH[0] {
            return Ok(());
        }
        queues.nudged_at = now;
        self.writer(trunk, Lane::Short).nudge()
    }

    fn remove(&mut self, trunk: TrunkId, blocking_tasks: &BlockingTasks, events: &mut impl Events) {
        Lane::BOTH.into_iter().for_each(|lane| self.on_sent(trunk, lane, u64::MAX, events));
        let mut queues = self.trunks[trunk.index()].take().expect("it is draining");
        queues.pairs.address.numbers.iter().for_each(|number| _ = self.by_number.remove(number));
        while let Some(hold) = queues.bulk_receives.pop_through(u64::MAX) {
            if let Hold::Slot(slot) = hold {
                self.bulk_buffers.put(slot);
            }
        }
        blocking_tasks.discard(queues.pairs);
    }
}

#[cold]
fn report(events: &mut impl Events, trunk: TrunkId, cause: &dyn std::fmt::Display) {
    events.failed(trunk, cause.to_string());
}

#[inline(always)]
fn queues_of(trunks: &mut [Option<Queues>], trunk: TrunkId) -> &mut Queues {
    trunks[trunk.index()].as_mut().expect("a trunk is not used once it has closed")
}
