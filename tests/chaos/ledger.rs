//! What each call was meant to do and what became of it, kept outside the code under test.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use tokio::time::Instant;
use tonic::Extensions;
use weir_rpc::Attachments;
use weir_tests::payload;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Unary,
    Download,
    Upload,
    Exchange,
}

/// What an episode runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum World {
    /// One thread, a paused clock and a simulated network, so a call's times are exact.
    Simulated,
    /// Several threads, the real clock and real links, so anything may be late.
    Real,
}

/// A way in which a handler misbehaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quirk {
    /// It blocks its thread before each of its first replies.
    Blocks(Duration),
    /// It panics in place of ending.
    Panics,
    /// It never ends, and leaves that to the call's deadline.
    Hangs,
    /// It reads only the first half of a request stream.
    RepliesEarly,
}

/// Both ends read it, so that each can check every byte that the other sends.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) id: u64,
    pub(crate) shape: Shape,
    pub(crate) request_sizes: Vec<usize>,
    pub(crate) reply_sizes: Vec<usize>,
    /// The sizes of the request's attachments, which the reply has too.
    pub(crate) attachment_sizes: Vec<usize>,
    /// How long the handler waits before each reply.
    pub(crate) think: Duration,
    /// The handler ends in an error of its own, after a stream's replies or in place of one reply.
    pub(crate) fails: bool,
    pub(crate) quirk: Option<Quirk>,
    pub(crate) may_run_again: bool,
}

impl Plan {
    /// An attachment's stamp has this for its run, unlike that of any message.
    const ATTACHED: u32 = u32::MAX;

    fn attachment_stamps(&self) -> impl Iterator<Item = Stamp> {
        (0..self.attachment_sizes.len()).map(|index| Stamp {
            call: self.id,
            index,
            run: Self::ATTACHED,
        })
    }

    pub(crate) fn attach(&self, extensions: &mut Extensions) {
        if !self.attachment_sizes.is_empty() {
            let bytes =
                self.attachment_stamps().map(|it| it.message(self.attachment_sizes[it.index]));
            extensions.insert(bytes.collect::<Attachments>());
        }
    }

    pub(crate) fn check_attached(&self, extensions: &Extensions) {
        let attached = extensions.get::<Attachments>().map_or(&[][..], |it| it);
        assert_eq!(attached.len(), self.attachment_sizes.len(), "the attachments of {self:?}");
        for (stamp, bytes) in self.attachment_stamps().zip(attached) {
            stamp.check(bytes, &self.attachment_sizes);
        }
    }
}

/// Which message of which call this is. A reply also says which run of the handler made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) call: u64,
    pub(crate) index: usize,
    pub(crate) run: u32,
}

impl Stamp {
    const BYTES: usize = 16;

    pub(crate) fn message(self, size: usize) -> Bytes {
        let mut bytes = Vec::with_capacity(Self::BYTES + size);
        bytes.put_u64(self.call);
        bytes.put_u32(self.index as u32);
        bytes.put_u32(self.run);
        bytes.put(payload(size));
        bytes.into()
    }

    pub(crate) fn of(mut bytes: &[u8]) -> Self {
        Self { call: bytes.get_u64(), index: bytes.get_u32() as usize, run: bytes.get_u32() }
    }

    #[track_caller]
    pub(crate) fn check(self, message: &[u8], sizes: &[usize]) {
        assert_eq!(Self::of(message), self, "a message is another's, or out of its place");
        let size = *sizes.get(self.index).expect("a stream has too many messages");
        assert!(message[Self::BYTES..] == payload(size), "the message {self:?} is corrupt");
    }
}

struct Record {
    plan: Arc<Plan>,
    runs: u32,
    was_never_sent: bool,
}

#[derive(Default)]
struct Books {
    records: Vec<Record>,
    live_handlers: usize,
    counts: BTreeMap<String, u64>,
    history: DefaultHasher,
}

#[derive(Clone)]
pub(crate) struct Ledger {
    books: Arc<Mutex<Books>>,
    started: Instant,
    pub(crate) world: World,
}

/// A handler that is running.
pub(crate) struct Run {
    pub(crate) ledger: Ledger,
    pub(crate) plan: Arc<Plan>,
    pub(crate) number: u32,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.ledger.books().live_handlers -= 1;
    }
}

impl Ledger {
    pub(crate) fn new(world: World) -> Self {
        Self { books: Arc::default(), started: Instant::now(), world }
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn calls(&self) -> u64 {
        self.books().records.len() as u64
    }

    pub(crate) fn live_handlers(&self) -> usize {
        self.books().live_handlers
    }

    pub(crate) fn open(&self, plan: impl FnOnce(u64) -> Plan) -> Arc<Plan> {
        let mut books = self.books();
        let plan = Arc::new(plan(books.records.len() as u64));
        books.records.push(Record { plan: plan.clone(), runs: 0, was_never_sent: false });
        plan
    }

    pub(crate) fn run(&self, call: u64) -> Run {
        let mut books = self.books();
        books.live_handlers += 1;
        let record = &mut books.records[call as usize];
        record.runs += 1;
        let run = Run { ledger: self.clone(), plan: record.plan.clone(), number: record.runs };
        let was_never_sent = record.was_never_sent;
        drop(books);
        assert!(!was_never_sent, "a call that was never sent has run: {:?}", run.plan);
        if run.number > 1 {
            assert!(run.plan.may_run_again, "a call has run twice: {:?}", run.plan);
            self.note("idempotent calls run again", call);
        }
        run
    }

    pub(crate) fn runs(&self, call: u64) -> u32 {
        self.books().records[call as usize].runs
    }

    pub(crate) fn declare_never_sent(&self, plan: &Plan) {
        // In this order, a handler that starts on another thread meanwhile fails one of the checks.
        self.books().records[plan.id as usize].was_never_sent = true;
        assert_eq!(self.runs(plan.id), 0, "a call that has run was never sent: {plan:?}");
    }

    /// Counts an event, and makes it and its time part of the fingerprint.
    pub(crate) fn note(&self, event: &str, subject: u64) {
        let mut books = self.books();
        (event, subject, self.started.elapsed()).hash(&mut books.history);
        match books.counts.get_mut(event) {
            Some(count) => *count += 1,
            None => drop(books.counts.insert(event.into(), 1)),
        }
    }

    pub(crate) fn tally(&self) -> Tally {
        let calls = self.calls();
        let books = self.books();
        Tally { calls, counts: books.counts.clone(), fingerprint: books.history.finish() }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    calls: u64,
    counts: BTreeMap<String, u64>,
    pub(crate) fingerprint: u64,
}

impl Tally {
    pub(crate) fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.fingerprint ^= other.fingerprint;
        for (event, count) in other.counts {
            *self.counts.entry(event).or_default() += count;
        }
    }

    /// A run in which nothing worked, or nothing went wrong, would prove nothing.
    pub(crate) fn assert_eventful(&self, world: World) {
        let count = |event| self.counts.get(event).copied().unwrap_or(0);
        let (least_answered, events): (_, &[_]) = match world {
            World::Simulated => (
                self.calls / 2,
                &[
                    "idempotent calls run again",
                    "faults: cut",
                    "faults: stall",
                    "faults: server killed",
                    "faults: client killed",
                ],
            ),
            // A busy machine makes more calls miss their deadlines.
            World::Real => (
                self.calls / 4,
                &[
                    "calls cancelled after a poll",
                    "handlers that blocked",
                    "handlers that hung",
                    "handlers that panicked",
                    "handlers that replied early",
                    "faults: server dropped",
                    "faults: channels dropped",
                ],
            ),
        };
        assert!(count("calls answered") > least_answered, "{self}");
        let in_either_world = [
            "calls cancelled",
            "replies with attachments",
            "calls Unavailable, may have run",
            "calls Unavailable, never sent",
            "calls DeadlineExceeded, may have run",
            "faults: server shut down",
        ];
        for &event in in_either_world.iter().chain(events) {
            assert!(count(event) > 0, "there were no {event:?} in\n{self}");
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>10} calls, fingerprint {:016x}", self.calls, self.fingerprint)?;
        self.counts.iter().try_for_each(|(event, count)| writeln!(f, "{count:>10} {event}"))
    }
}
