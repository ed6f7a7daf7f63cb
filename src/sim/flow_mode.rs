//! Flow mode: each flow is one message on a queue pair of its own.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use super::fabric::{Class, Completion, Fabric, QpId};
use super::scenario::Flow;
use super::topology::NodeId;
use super::{FlowOutcome, Outcome, Sample};
use crate::units::Time;

const START_TIMER: u32 = 0;
const SAMPLE_TIMER: u32 = 1;
const MAX_SAMPLES: usize = 512;
const WATCHED_FLOWS: usize = 32;
const MAX_PACKETS_IN_FLIGHT: usize = 4_000_000;
/// Sending this many times the packets needed is taken for a livelock.
const MAX_SENDS_PER_PACKET: u64 = 200;
/// Simulated time without a delivery after which the flows under way are taken to be stuck.
const MAX_STALL: Duration = Duration::from_secs(600);

/// One run of a scenario, checked and ready.
pub struct Simulation {
    fabric: Fabric,
    classes: Vec<Class>,
    /// Of the flows that have started.
    qps: Vec<QpId>,
    watched: Vec<usize>,
    sample_interval: Duration,
    finished: usize,
    failed: usize,
    first_failed: Option<usize>,
    outcome: Outcome,
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation").field("flows", &self.classes.len()).finish_non_exhaustive()
    }
}

impl Simulation {
    pub(super) fn new(fabric: Fabric, mut flows: Vec<Flow>, data_packets: u64) -> Self {
        flows.sort_by_key(|flow| flow.start);
        let origin = flows.first().map_or(Duration::ZERO, |flow| flow.start);
        let mut watched: Vec<_> = (0..flows.len()).collect();
        watched.sort_by_key(|&index| Reverse(flows[index].bytes));
        watched.truncate(WATCHED_FLOWS);
        let unstarted = |flow: Flow| FlowOutcome {
            group: flow.group,
            from: flow.from.0,
            to: flow.to.0,
            bytes: flow.bytes,
            start: flow.start - origin,
            completion: None,
            ideal: Duration::ZERO,
            progress: Vec::new(),
        };
        Self {
            fabric,
            classes: flows.iter().map(|flow| flow.class).collect(),
            qps: Vec::new(),
            watched,
            sample_interval: Duration::from_micros(1),
            finished: 0,
            failed: 0,
            first_failed: None,
            outcome: Outcome {
                flows: flows.into_iter().map(unstarted).collect(),
                samples: Vec::new(),
                data_packets,
                pauses: 0,
                drops: 0,
                timeouts: 0,
                peak_queue_bytes: 0,
                failure: None,
            },
        }
    }

    /// Runs to the end, now and then telling `progress` the share of the bytes delivered.
    pub fn run(mut self, mut progress: impl FnMut(f64)) -> Outcome {
        let total_bytes: u64 = self.outcome.flows.iter().map(|flow| flow.bytes).sum();
        self.fabric.set_timer(Time::ZERO, SAMPLE_TIMER);
        self.fabric.set_timer(Time::ZERO, START_TIMER);
        let (mut delivered, mut last_progress) = (0, Time::ZERO);
        let mut cause = None;
        while cause.is_none() && self.finished + self.failed < self.classes.len() {
            let underway = self.qps.len() > self.finished + self.failed;
            match self.fabric.poll() {
                None => cause = Some(self.deadlock().unwrap_or("the fabric fell silent".into())),
                Some(Completion::Timer(START_TIMER)) => self.start_next(),
                Some(Completion::Timer(_)) => self.sample(),
                Some(Completion::Acknowledged { tag }) => self.finish(tag as usize),
                Some(Completion::Failed { tag }) => {
                    self.first_failed.get_or_insert(tag as usize);
                    self.failed += 1;
                }
                Some(Completion::Delivered { .. } | Completion::Busy) => {}
            }
            if self.fabric.counters().delivered_bytes > delivered || !underway {
                (delivered, last_progress) =
                    (self.fabric.counters().delivered_bytes, self.fabric.now());
                progress(delivered as f64 / total_bytes as f64);
            }
            cause = cause.or_else(|| self.past_limits(last_progress));
        }
        self.conclude(cause)
    }

    fn start_next(&mut self) {
        let index = self.qps.len();
        let flow = &mut self.outcome.flows[index];
        let qp = self.fabric.open(NodeId(flow.from), NodeId(flow.to), self.classes[index]);
        flow.ideal = self.fabric.ideal_time(qp, flow.bytes);
        self.fabric.post(qp, flow.bytes, index as u64);
        self.qps.push(qp);
        if let Some(next) = self.outcome.flows.get(index + 1) {
            self.fabric.set_timer(Time::ZERO + next.start, START_TIMER);
        }
    }

    fn finish(&mut self, index: usize) {
        let flow = &mut self.outcome.flows[index];
        flow.completion = Some(self.fabric.now().since(Time::ZERO + flow.start));
        self.fabric.close(self.qps[index]);
        self.finished += 1;
    }

    fn sample(&mut self) {
        if self.outcome.samples.len() == MAX_SAMPLES {
            self.sample_interval *= 2;
            thin(&mut self.outcome.samples);
            self.watched.iter().for_each(|&index| thin(&mut self.outcome.flows[index].progress));
        }
        let counters = self.fabric.counters();
        self.outcome.samples.push(Sample {
            time: self.fabric.now().since(Time::ZERO),
            queue_bytes: self.fabric.deepest_queue_bytes(),
            delivered_bytes: counters.delivered_bytes,
            pauses: counters.pauses,
            drops: counters.drops,
        });
        for &index in &self.watched {
            let flow = &mut self.outcome.flows[index];
            let open = self.qps.get(index).and_then(|&qp| self.fabric.received_bytes(qp));
            let closed = flow.completion.map(|_| flow.bytes).or(flow.progress.last().copied());
            flow.progress.push(open.or(closed).unwrap_or(0));
        }
        // Sampling alone must not keep a deadlocked fabric running.
        if !self.fabric.is_idle() {
            self.fabric.set_timer(self.fabric.now() + self.sample_interval, SAMPLE_TIMER);
        }
    }

    fn past_limits(&self, last_progress: Time) -> Option<String> {
        if self.fabric.packets_in_flight() > MAX_PACKETS_IN_FLIGHT {
            Some(format!("the fabric holds more than the limit of {MAX_PACKETS_IN_FLIGHT} packets"))
        } else if self.fabric.counters().sent_packets
            > MAX_SENDS_PER_PACKET * self.outcome.data_packets
        {
            Some(format!(
                "livelock: over {MAX_SENDS_PER_PACKET} times the packets needed were sent"
            ))
        } else if self.fabric.now().since(last_progress) > MAX_STALL {
            let stalled = || format!("nothing arrived for {MAX_STALL:?} of simulated time");
            Some(self.deadlock().unwrap_or_else(stalled))
        } else {
            None
        }
    }

    fn deadlock(&self) -> Option<String> {
        let held = self.fabric.held_links().take(16);
        let links: Vec<_> = held.map(|(from, to)| format!("{} -> {}", from.0, to.0)).collect();
        (!links.is_empty()).then(|| format!("PFC deadlock on links {}", links.join(", ")))
    }

    fn conclude(mut self, cause: Option<String>) -> Outcome {
        let unfinished = || self.outcome.flows.iter().position(|flow| flow.completion.is_none());
        if let Some(index) = self.first_failed.or_else(unfinished) {
            let first = &self.outcome.flows[index];
            let cause = cause.or_else(|| self.deadlock());
            self.outcome.failure = Some(format!(
                "{} of {} flows never finished, the first from host {} to {}: {}",
                self.classes.len() - self.finished,
                self.classes.len(),
                first.from,
                first.to,
                cause.as_deref().unwrap_or("their queue pairs ran out of retries"),
            ));
        }
        let counters = self.fabric.counters();
        Outcome {
            pauses: counters.pauses,
            drops: counters.drops,
            timeouts: counters.timeouts,
            peak_queue_bytes: counters.peak_queue_bytes,
            ..self.outcome
        }
    }
}

/// Keeps every other item, from the first.
fn thin<T: Copy>(items: &mut Vec<T>) {
    *items = items.iter().copied().step_by(2).collect();
}
