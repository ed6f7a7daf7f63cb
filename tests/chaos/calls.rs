//! Makes one random call, and judges its outcome.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use futures::{Stream, StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Request, Response, Status};
use weir_rpc::{Channel, was_never_sent};
use weir_tests::pb::{Order, Reply, puppet_client, puppet_native};

use crate::ledger::{Ledger, Plan, Quirk, Shape, Stamp, World};
use crate::service::{CALL_ID, PLANNED_FAILURE};

/// Far beyond the longest fault, with every retry that can follow it.
const HANG: Duration = Duration::from_secs(600);
/// How long anything that is bound to happen may take on the real clock.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// tokio's timers round up, and a retry sets a new one.
const LATENESS: Duration = Duration::from_millis(10);

/// A channel, with what a caller must know of its settings.
#[derive(Clone)]
pub(crate) struct Line {
    pub(crate) channel: Channel,
    pub(crate) is_idempotent: bool,
    /// It covers only the wait for the reply to begin.
    pub(crate) timeout: Option<Duration>,
}

pub(crate) fn millis(random: &mut Rng, most: u64) -> Duration {
    Duration::from_millis(random.u64(..=most))
}

fn size(random: &mut Rng) -> usize {
    match random.u32(..1000) {
        0 => random.usize(..600_000),
        1..20 => random.usize(..70_000),
        // On both sides of the largest message that needs no grant.
        20..60 => random.usize(4500..4620),
        _ => random.usize(..100),
    }
}

fn quirk(random: &mut Rng) -> Option<Quirk> {
    match random.u32(..200) {
        0 => Some(Quirk::Blocks(millis(random, 15))),
        1..5 => Some(Quirk::Panics),
        5..9 => Some(Quirk::Hangs),
        9..40 => Some(Quirk::RepliesEarly),
        _ => None,
    }
}

fn plan(id: u64, world: World, line: &Line, random: &mut Rng, is_calm: bool) -> Plan {
    let attachments = if !is_calm && random.u32(..25) == 0 { random.usize(1..4) } else { 0 };
    let length = if random.u32(..50) == 0 { random.usize(..100) } else { random.usize(..5) };
    let (shape, requests, replies) = match random.u32(..10) {
        0 => (Shape::Download, 1, length),
        1 => (Shape::Upload, length, 1),
        2 => (Shape::Exchange, length, length),
        _ => (Shape::Unary, 1, 1),
    };
    Plan {
        id,
        shape,
        request_sizes: (0..requests).map(|_| size(random)).collect(),
        reply_sizes: (0..replies).map(|_| size(random)).collect(),
        attachment_sizes: (0..attachments).map(|_| size(random).max(size(random))).collect(),
        think: if random.u32(..5) == 0 { millis(random, 5) } else { Duration::ZERO },
        fails: random.u32(..30) == 0,
        quirk: if world == World::Real && !is_calm { quirk(random) } else { None },
        may_run_again: line.is_idempotent,
    }
}

struct Caller<'a> {
    ledger: &'a Ledger,
    plan: Arc<Plan>,
    timeout: Option<Duration>,
    /// Before each message of a stream, in either direction.
    pause: Duration,
}

impl Caller<'_> {
    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        // A unary handler finds the call's id in its message, so most have no metadata.
        if self.plan.shape != Shape::Unary || self.plan.id.is_multiple_of(8) {
            request.metadata_mut().insert(CALL_ID, self.plan.id.into());
        }
        self.plan.attach(request.extensions_mut());
        self.timeout.inspect(|&timeout| request.set_timeout(timeout));
        request
    }

    fn one(&self) -> Request<Order> {
        self.request(order(&self.plan, 0))
    }

    fn many(&self) -> Request<impl Stream<Item = Order> + Send + use<>> {
        let (plan, pause) = (self.plan.clone(), self.pause);
        self.request(stream::iter(0..plan.request_sizes.len()).then(move |index| {
            let order = order(&plan, index);
            async move {
                rest(pause).await;
                order
            }
        }))
    }

    /// All the replies must be from one run of the handler, in order, and none may be missing.
    async fn read(
        &self,
        response: Response<impl Stream<Item = Result<Reply, Status>>>,
    ) -> Result<(), Status> {
        let (_, replies, extensions) = response.into_parts();
        self.plan.check_attached(&extensions);
        if !self.plan.attachment_sizes.is_empty() {
            self.ledger.note("replies with attachments", self.plan.id);
        }
        let (mut replies, mut index, mut first_run) = (pin!(replies), 0, None);
        while let Some(reply) = replies.next().await.transpose()? {
            let run = *first_run.get_or_insert(Stamp::of(&reply.payload).run);
            Stamp { call: self.plan.id, index, run }.check(&reply.payload, &self.plan.reply_sizes);
            index += 1;
            rest(self.pause).await;
        }
        assert_eq!(index, self.plan.reply_sizes.len(), "half a reply looked whole");
        Ok(())
    }

    async fn call(&self, channel: Channel, is_native: bool) -> Result<(), Status> {
        macro_rules! call {
            ($client:expr) => {{
                let only = |reply| stream::iter([Ok(reply)]);
                match self.plan.shape {
                    Shape::Unary => self.read($client.unary(self.one()).await?.map(only)).await,
                    Shape::Upload => self.read($client.upload(self.many()).await?.map(only)).await,
                    Shape::Download => self.read($client.download(self.one()).await?).await,
                    Shape::Exchange => self.read($client.exchange(self.many()).await?).await,
                }
            }};
        }
        match is_native {
            true => call!(puppet_native::PuppetClient::new(channel)),
            false => call!(puppet_client::PuppetClient::new(channel)),
        }
    }

    /// Returns whether the call was answered.
    fn judge(&self, outcome: Result<(), Status>, took: Duration, limit: Option<Duration>) -> bool {
        let (plan, ledger) = (&self.plan, self.ledger);
        let status = outcome.err().unwrap_or_else(|| Status::ok(""));
        let ends = !matches!(plan.quirk, Some(Quirk::Panics | Quirk::Hangs));
        let is_expected = match status.code() {
            Code::Ok => ends && !plan.fails && ledger.runs(plan.id) > 0,
            PLANNED_FAILURE => ends && plan.fails && status.message() == plan.id.to_string(),
            Code::Internal => plan.quirk == Some(Quirk::Panics) && ledger.runs(plan.id) > 0,
            Code::DeadlineExceeded => limit.is_some_and(|limit| took + LATENESS >= limit),
            Code::Unavailable | Code::ResourceExhausted => true,
            Code::Unimplemented => {
                !plan.attachment_sizes.is_empty() && status.message().contains("gRPC")
            }
            _ => false,
        };
        assert!(is_expected, "{plan:?} ended after {took:?} of {limit:?} in {status:?}");
        let paused = (self.pause + Duration::from_millis(1)) * plan.reply_sizes.len() as u32;
        // Once a handler has run, its reply may have begun.
        let binding = if ledger.runs(plan.id) > 0 { self.timeout } else { limit };
        let is_late = ledger.world == World::Simulated
            && binding.is_some_and(|limit| took > limit + paused + LATENESS);
        assert!(
            !is_late,
            "{plan:?} outlived its {limit:?}, and took {took:?} to end in {status:?}"
        );
        let is_answered = matches!(status.code(), Code::Ok | PLANNED_FAILURE);
        if is_answered {
            ledger.note("calls answered", plan.id);
        } else if was_never_sent(&status) {
            ledger.declare_never_sent(plan);
            ledger.note(&format!("calls {:?}, never sent", status.code()), plan.id);
        } else {
            ledger.note(&format!("calls {:?}, may have run", status.code()), plan.id);
        }
        is_answered
    }
}

fn order(plan: &Plan, index: usize) -> Order {
    let stamp = Stamp { call: plan.id, index, run: 0 };
    Order { payload: stamp.message(plan.request_sizes[index]), ..Order::default() }
}

async fn rest(pause: Duration) {
    if !pause.is_zero() {
        sleep(pause).await;
    }
}

/// Drops `call` if it is still pending after this many polls. Most calls on a real link are over
/// before a timer could cancel them.
async fn cancel_after<T>(mut polls: Option<u32>, call: impl Future<Output = T>) -> Option<T> {
    let mut call = pin!(call);
    poll_fn(|cx| {
        let outcome = call.as_mut().poll(cx);
        polls = polls.map(|left| left - 1);
        if outcome.is_pending() && polls == Some(0) { Poll::Ready(None) } else { outcome.map(Some) }
    })
    .await
}

/// Returns whether the call was answered. One that `is_calm` has no deadline of its own, no quirk
/// and no attachments, which gRPC would refuse, and is not cancelled.
pub(crate) async fn call(ledger: &Ledger, line: Line, random: &mut Rng, is_calm: bool) -> bool {
    let is_real = ledger.world == World::Real;
    let plan = ledger.open(|id| plan(id, ledger.world, &line, random, is_calm));
    let mut sometimes =
        |odds, most| (!is_calm && random.u32(..odds) == 0).then(|| millis(random, most));
    let odds_of_timeout = if plan.quirk == Some(Quirk::Hangs) { 1 } else { 6 };
    let (timeout_of_call, patience) = (sometimes(odds_of_timeout, 100), sometimes(10, 12));
    let pause = sometimes(8, 4).unwrap_or_default();
    let polls = (is_real && !is_calm && random.u32(..10) == 0).then(|| random.u32(1..5));
    let caller = Caller { ledger, plan, timeout: timeout_of_call, pause };
    let (started, limit) = (Instant::now(), caller.timeout.into_iter().chain(line.timeout).min());
    let calling = cancel_after(polls, Box::pin(caller.call(line.channel, random.u32(..3) > 0)));
    let hang = if is_real { PATIENCE } else { HANG };
    let outcome = timeout(patience.unwrap_or(hang), calling).await;
    // The timer's own wake-up would complete a call whose wake-up was lost.
    let has_hung = patience.is_none() && started.elapsed() >= hang;
    assert!(!has_hung, "a call has hung: {:?}", caller.plan);
    let event = match outcome {
        Ok(Some(outcome)) => return caller.judge(outcome, started.elapsed(), limit),
        Ok(None) => "calls cancelled after a poll",
        Err(_) => "calls cancelled",
    };
    ledger.note(event, caller.plan.id);
    false
}

/// Calls on random lines until the episode has made `calls` in all.
pub(crate) async fn keep_calling(
    ledger: Ledger,
    any_line: impl Fn(&mut Rng) -> Line,
    calls: u64,
    mut random: Rng,
) {
    while ledger.calls() < calls {
        if !call(&ledger, any_line(&mut random), &mut random, false).await {
            // Or calls that fail at once would use up the episode in no time.
            sleep(millis(&mut random, 20)).await;
        }
    }
}
