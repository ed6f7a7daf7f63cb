//! Seeded scripts of what the two ends of one bidirectional call do.

use tonic::Code;

/// Small, just over a packet, and too large for a batch. No script fills a window with these.
const SIZES: [usize; 5] = [0, 9, 700, 5000, 40_000];
const MAX_MESSAGES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Send(usize),
    /// The client drops the sender of its request stream.
    HalfClose,
    ReadReply,
    /// The client drops a reply that has begun.
    DropReply,
    /// The client drops the call's future before the reply has begun.
    Cancel,
    /// The request's timeout passes before the reply has begun.
    TimeOut,
    /// The handler returns its stream.
    Begin,
    Reply(usize),
    /// The handler ends the reply, or returns an error in place of a stream.
    End(Code),
    ReadRequest,
    DropRequest,
    /// The server is given the signal to shut down.
    ShutDown,
}

use Step::*;

/// The steps so far, which decide what can come next.
#[derive(Debug, Default)]
pub(super) struct Script(pub(super) Vec<Step>);

impl Script {
    pub(super) fn new(seed: u64) -> Self {
        let (mut random, mut script) = (fastrand::Rng::with_seed(seed), Self::default());
        for _ in 0..random.usize(4..24) {
            let size = SIZES[random.usize(..SIZES.len())];
            let rare = [Cancel, TimeOut, DropRequest, ShutDown, End(Code::NotFound), HalfClose];
            let step = match random.usize(..12) {
                0..=2 => Send(size),
                3 | 4 => Reply(size),
                5 => Begin,
                6 => [ReadReply, ReadRequest][random.usize(..2)],
                7 => [End(Code::Ok), DropReply, Begin][random.usize(..3)],
                8 => [HalfClose, DropReply, Begin][random.usize(..3)],
                _ => rare[random.usize(..rare.len())],
            };
            script.0.extend(script.allows(step).then_some(step));
        }
        script
    }

    pub(super) fn has(&self, steps: &[Step]) -> bool {
        self.0.iter().any(|step| steps.contains(step))
    }

    fn count(&self, is_counted: fn(&Step) -> bool) -> usize {
        self.0.iter().filter(|step| is_counted(step)).count()
    }

    /// Whether the step can be taken, never waits for ever, and has one possible outcome.
    fn allows(&self, step: Step) -> bool {
        let sent = self.count(|step| matches!(step, Send(_)));
        let replied = self.count(|step| matches!(step, Reply(_)));
        let has_ended = self.count(|step| matches!(step, End(_))) > 0;
        // After a shutdown no other call can show that a step has taken effect.
        let is_open = !self.has(&[Cancel, TimeOut]);
        let may_drop = is_open && !self.has(&[ShutDown]);
        match step {
            Send(_) => is_open && !self.has(&[HalfClose]) && sent < MAX_MESSAGES,
            HalfClose => is_open && !self.has(&[HalfClose]),
            ReadReply => !self.has(&[DropReply]) && self.count(|it| *it == ReadReply) < replied,
            DropReply => may_drop && self.has(&[Begin]) && !self.has(&[DropReply]),
            Cancel | TimeOut => may_drop && !self.has(&[Begin]) && !has_ended,
            Begin => is_open && !self.has(&[Begin]) && !has_ended,
            Reply(_) => self.has(&[Begin]) && !has_ended && replied < MAX_MESSAGES,
            End(code) => is_open && !has_ended && (self.has(&[Begin]) || code != Code::Ok),
            ReadRequest => !self.has(&[DropRequest]) && self.count(|it| *it == ReadRequest) < sent,
            DropRequest => may_drop && !self.has(&[DropRequest]),
            ShutDown => may_drop,
        }
    }

    /// The sizes of the request's messages.
    pub(super) fn sent(&self) -> Vec<usize> {
        self.0
            .iter()
            .filter_map(|step| if let Send(size) = step { Some(*size) } else { None })
            .collect()
    }

    /// Whether the call was given up before its request had ended.
    pub(super) fn cuts_request(&self) -> bool {
        self.has(&[Cancel, TimeOut]) && !self.has(&[HalfClose])
    }
}
