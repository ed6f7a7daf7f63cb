//! Polls the processes' ducts, and runs the switch between them and the endpoint's trunks.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use slotmap::SecondaryMap;
use tokio::sync::oneshot;

use super::switch::{ProcessKey, Rings, Switch, Trunks};
use crate::buffer::Arena;
use crate::link::readiness::ReadyList;
use crate::link::shm::{Broken, Duct, Label};
use crate::protocol::{CallKey, Protocol};
use crate::units::{Lane, Time};
use crate::worker::{Passenger, TransportId, Transports};

/// The most packets that are taken from one process in a turn, by lane.
const BATCH: [u32; 2] = [16, 1];
/// A duct that has been unused for this long is no longer polled, and asks for its doorbell.
const COOL_AFTER: Duration = Duration::from_millis(10);

struct Attached {
    duct: Duct,
    waker: Waker,
    /// It is on the list of those that are polled.
    is_hot: bool,
    was_used: bool,
    /// Tells the task that let the process in why it has gone.
    departure: oneshot::Sender<Broken>,
}

#[derive(Default)]
struct Ducts {
    all: SecondaryMap<ProcessKey, Attached>,
    hot: Vec<ProcessKey>,
}

impl Ducts {
    fn heat(&mut self, process: ProcessKey) -> Option<&mut Attached> {
        let attached = self.all.get_mut(process)?;
        attached.was_used = true;
        if !std::mem::replace(&mut attached.is_hot, true) {
            self.hot.push(process);
        }
        Some(attached)
    }
}

impl Rings for Ducts {
    fn has_room(&mut self, process: ProcessKey, lane: Lane) -> bool {
        self.heat(process).is_some_and(|attached| attached.duct.has_room(lane))
    }

    fn send(&mut self, process: ProcessKey, lane: Lane, label: Label, bytes: &[u8]) {
        self.all[process].duct.send(lane, label, bytes, &[]);
    }
}

impl Trunks for Transports<'_> {
    fn protocol(&mut self, transport: TransportId) -> &mut Protocol {
        self.protocol(transport)
    }

    fn transmit(&mut self, transport: TransportId) {
        self.transmit(transport);
    }

    fn watch(&mut self, transport: TransportId, call: CallKey, waker: &Waker) {
        self.watch(transport, call, waker);
    }
}

pub(super) struct Relay {
    pub(super) switch: Switch,
    ducts: Ducts,
    rung: ReadyList<ProcessKey>,
    visiting: Vec<ProcessKey>,
    arena: Arena,
    next_cooling: Time,
    /// Processes that have gone, with whoever is to be told once the worker's lock is free.
    pub(super) departed: Vec<(oneshot::Sender<Broken>, Broken)>,
}

impl Relay {
    pub(super) fn new() -> Self {
        let (ducts, visiting, arena, next_cooling, departed) = Default::default();
        let (switch, rung) = (Switch::new(), ReadyList::new());
        Self { switch, ducts, rung, visiting, arena, next_cooling, departed }
    }

    /// Starts to serve a process's duct. The receiver is told why that has ended.
    pub(super) fn attach(&mut self, process: ProcessKey, duct: Duct) -> oneshot::Receiver<Broken> {
        let (departure, departed) = oneshot::channel();
        let waker = self.rung.waker(process);
        let attached = Attached { duct, waker, is_hot: false, was_used: true, departure };
        self.ducts.all.insert(process, attached);
        self.rung.push(process);
        departed
    }

    /// Takes a bounded batch from a process. Returns whether there was anything.
    fn take_packets(&mut self, process: ProcessKey, batch: [u32; 2]) -> Result<bool, Broken> {
        let Some(attached) = self.ducts.all.get_mut(process) else { return Ok(false) };
        attached.duct.disarm();
        let mut progress = attached.duct.take_regained_room();
        if progress {
            self.switch.handle_room(process);
        }
        for lane in Lane::BOTH {
            for _ in 0..batch[lane.index()] {
                let has_taken = self.switch.accepts_from(process, lane)
                    && attached.duct.receive(lane, |label, head, rest| {
                        let packet = if lane == Lane::Short {
                            self.arena.copy(head)
                        } else {
                            let mut packet = Vec::with_capacity(head.len() + rest.len());
                            packet.extend_from_slice(head);
                            rest.append_to(&mut packet);
                            Bytes::from(packet)
                        };
                        self.switch.handle_packet(process, lane, label, packet);
                    })?;
                if !has_taken {
                    break;
                }
                progress = true;
            }
        }
        attached.was_used |= progress;
        Ok(progress)
    }

    fn answer_doorbells(&mut self) {
        while let Some(process) = self.visiting.pop() {
            let Some(Attached { duct, waker, .. }) = self.ducts.heat(process) else { continue };
            match duct.answer_doorbell(waker) {
                Ok(true) => self.rung.push(process),
                Ok(false) => {}
                Err(broken) => {
                    // Its last replies, and its reasons for leaving, are still in the ring.
                    let _ = self.take_packets(process, [2 * BATCH[0], 0]);
                    self.detach(process, broken);
                }
            }
        }
    }

    fn detach(&mut self, process: ProcessKey, broken: Broken) {
        self.switch.remove_process(process, "the peer's process has left its multiplexer");
        self.departed.extend(self.ducts.all.remove(process).map(|it| (it.departure, broken)));
    }

    /// Arms the ducts that `is_idle` picks. Returns whether any of those has news after all.
    fn cool_where(&mut self, mut is_idle: impl FnMut(&mut Attached) -> bool) -> bool {
        let mut any_news = false;
        self.ducts.hot.retain(|&process| {
            let Some(attached) = self.ducts.all.get_mut(process) else { return false };
            if is_idle(attached) {
                let duct = &mut attached.duct;
                duct.arm();
                let is_read = |lane| self.switch.accepts_from(process, lane);
                let has_news = Lane::BOTH.into_iter().any(|lane| {
                    is_read(lane) && duct.has_packet(lane) || duct.has_regained_room(lane)
                });
                any_news |= has_news;
                // No doorbell will ring for packets that have been left in the ring.
                attached.is_hot = has_news || !Lane::BOTH.into_iter().all(is_read);
            }
            attached.is_hot
        });
        any_news
    }
}

impl Passenger for Relay {
    fn turn(&mut self, now: Time, transports: &mut Transports<'_>) -> bool {
        self.rung.take(&mut self.visiting);
        let mut progress = !self.visiting.is_empty();
        self.answer_doorbells();
        for index in 0..self.ducts.hot.len() {
            let process = self.ducts.hot[index];
            match self.take_packets(process, BATCH) {
                Ok(any) => progress |= any,
                Err(broken) => self.detach(process, broken),
            }
        }
        progress |= self.switch.turn(now, transports, &mut self.ducts);
        if progress {
            for &process in &self.ducts.hot {
                self.ducts.all.get_mut(process).into_iter().for_each(|it| it.duct.flush());
            }
        }
        if now >= self.next_cooling {
            self.next_cooling = now + COOL_AFTER;
            self.cool_where(|attached| !std::mem::take(&mut attached.was_used));
        }
        progress
    }

    fn poll_sleep(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let has_work = self.cool_where(|_| true)
            || self.rung.poll_any(cx).is_ready()
            || self.switch.poll_work(cx).is_ready();
        if has_work { Poll::Ready(()) } else { Poll::Pending }
    }
}
