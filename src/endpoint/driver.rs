//! The task that polls an endpoint's links, starts handlers, and keeps its timers.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::time::Sleep;

use super::alarm::Alarm;
use super::dispatch::Dispatcher;
use super::place::PortId;
use super::port::KEPT_CALLS;
use super::spin::Spinner;
use super::state::State;
use super::{Endpoint, Wait};
use crate::units::Time;

const TICK: Duration = Duration::from_millis(100);
/// Waking up is all that idle connections cost, so it is done less often once they have been idle
/// for long enough to have given everything back.
const QUIET_TICK: Duration = Duration::from_millis(400);
const QUIET_AFTER: Duration = Duration::from_secs(3);
/// With no connections, the only thing to check is whether anyone still has the endpoint.
const UNUSED_TICK: Duration = Duration::from_secs(2);
/// A tick this late means that the runtime was not running, so what the links know is stale.
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// A pace that is finer than this is not worth sleeping for, except under [`Wait::Event`].
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
/// How long the driver keeps its thread while it has work.
const BUSY_SLICE: Duration = Duration::from_micros(50);
/// How long it polls in vain between yields. Each yield costs a system call, so where turns are
/// slow too it takes a least number of them.
const IDLE_SLICE: Duration = Duration::from_micros(5);
const IDLE_SLICE_TURNS: u32 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    /// It will be polled again without being woken.
    #[default]
    Running,
    /// The links are armed, and so is its timer.
    Asleep,
    /// A lone caller is polling the links itself. They are not armed, so whoever stops doing that
    /// with something left to wait for must wake the driver. Its next tick does too.
    Relieved,
    Stopped,
}

/// What the rest of the endpoint knows of the driver.
#[derive(Debug, Default)]
pub(super) struct DriverState {
    mode: Mode,
    waker: Option<Waker>,
    alarm: Time,
    next_tick: Time,
    /// When a packet last crossed, or a connection or a call was last seen to be starting or open.
    active_at: Time,
    /// Counts what tasks do to calls, which tells the driver whether those that it woke have run.
    pub(super) call_operations: u64,
    operations_at_tick: u64,
    /// Tasks that waited for the lock have been woken, perhaps into the driver's own run queue.
    pub(super) has_woken_tasks: bool,
    pub(super) caller_spinner: Spinner,
    /// How long lone callers have polled since one of them last yielded.
    pub(super) caller_polled: Duration,
}

impl DriverState {
    pub(super) fn is_running(&self) -> bool {
        self.mode == Mode::Running
    }

    pub(super) fn is_relieved(&self) -> bool {
        self.mode == Mode::Relieved
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.mode == Mode::Stopped
    }

    pub(super) fn has_stalled(&self, now: Time) -> bool {
        self.is_late_by(now, STALLED_AFTER)
    }

    pub(super) fn is_late_by(&self, now: Time, delay: Duration) -> bool {
        now > self.next_tick + delay
    }

    pub(super) fn sleeps_past(&self, time: Time) -> bool {
        self.mode == Mode::Asleep && time < self.alarm
    }

    pub(super) fn relieve(&mut self) {
        if !self.has_stopped() {
            self.mode = Mode::Relieved;
        }
    }

    /// The waker to wake, if the driver is not going to run anyway.
    pub(super) fn summon(&mut self) -> Option<Waker> {
        if matches!(self.mode, Mode::Running | Mode::Stopped) {
            return None;
        }
        self.mode = Mode::Running;
        self.waker.take()
    }

    pub(super) fn tick_at(&mut self, time: Time) {
        self.next_tick = time;
    }

    /// New work should not wait out the long tick of a quiet or unused endpoint.
    #[inline]
    pub(super) fn tick_soon(&mut self, now: Time) {
        self.active_at = now;
        self.next_tick = self.next_tick.min(now + TICK);
    }

    fn park(&mut self, mode: Mode, alarm: Time, cx: &Context<'_>) -> Step {
        (self.mode, self.alarm) = (mode, alarm);
        self.waker = Some(cx.waker().clone());
        Step::Park(alarm)
    }
}

/// Lets the runtime run everything else, its I/O and timers included, before it polls `cx` again.
pub(super) fn yield_to_runtime(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// How long a task that polls links keeps its thread.
pub(super) struct Slice {
    started: Time,
    busy_at: Time,
    idle_turns: u32,
}

impl Slice {
    pub(super) fn new(now: Time) -> Self {
        Self { started: now, busy_at: now, idle_turns: 0 }
    }

    #[inline]
    pub(super) fn on_turn(&mut self, now: Time, progress: bool) {
        if progress {
            (self.busy_at, self.idle_turns) = (now, 0);
        } else {
            self.idle_turns += 1;
        }
    }

    #[inline]
    pub(super) fn is_over(&self, now: Time) -> bool {
        let is_idle = self.idle_turns >= IDLE_SLICE_TURNS && now.since(self.busy_at) >= IDLE_SLICE;
        is_idle || self.busy_at.since(self.started) >= BUSY_SLICE
    }
}

enum Step {
    Again {
        progress: bool,
    },
    /// This many tasks have been woken, and should run now.
    HandOver(usize),
    Yield,
    Park(Time),
    /// The same, where being late would cost throughput.
    Pace(Time),
    Exit,
}

pub(super) struct Driver {
    endpoint: Arc<Endpoint>,
    timer: Option<(Time, Pin<Box<Sleep>>)>,
    /// Made when traffic is first paced.
    pacing_alarm: Option<Alarm>,
    dispatcher: Dispatcher,
    spinner: Spinner,
    /// There has been traffic since the driver last slept, so more may follow.
    expects_traffic: bool,
    /// `call_operations` when the driver last handed over, until the tasks are seen to have run.
    handed_over_at: Option<u64>,
}

impl Driver {
    pub(super) fn new(endpoint: Arc<Endpoint>) -> Self {
        let (timer, dispatcher, spinner, expects_traffic, handed_over_at) = Default::default();
        let pacing_alarm = None;
        Self { endpoint, timer, pacing_alarm, dispatcher, spinner, expects_traffic, handed_over_at }
    }

    fn step(
        &mut self,
        endpoint: &Endpoint,
        state: &mut State,
        now: Time,
        cx: &mut Context<'_>,
    ) -> Step {
        let tick_is_due = now >= state.driver.next_tick;
        if state.driver.is_relieved() && !tick_is_due {
            self.spinner.interrupt();
            self.expects_traffic = false;
            return state.driver.park(Mode::Relieved, state.driver.next_tick, cx);
        }
        state.driver.mode = Mode::Running;
        state.attend(endpoint, now);
        let sends = state.ports.iter().any(|port| port.protocol.wants_transmit());
        let progress = state.turn(now);
        if tick_is_due {
            if state.connection_count() == 0 && Arc::strong_count(&self.endpoint) == OWN_REFERENCES
            {
                return Step::Exit;
            }
            tick(endpoint, state, now);
            self.dispatcher.incoming.shrink_to(KEPT_CALLS);
            state.incoming.shrink_to(KEPT_CALLS);
        }
        if progress {
            self.spinner.on_arrival();
        } else if sends {
            self.spinner.interrupt();
        }
        if progress || sends {
            self.expects_traffic = true;
            state.driver.tick_soon(now);
        }
        let tasks_have_run = self.handed_over_at.take() != Some(state.driver.call_operations);
        if !state.incoming.is_empty() {
            self.dispatcher.take_batch(state);
            return Step::Again { progress: true };
        }

        let wait = endpoint.config.wait;
        let pacing = state.ports.iter().filter_map(|port| port.protocol.next_pacing()).min();
        let horizon = if wait == Wait::Event { now } else { now + SHORTEST_SLEEP };
        let has_work = pacing.is_some_and(|time| time <= horizon)
            || state.ports.iter().any(|port| port.protocol.wants_transmit());
        let wants_to_poll =
            self.expects_traffic || wait == Wait::Spin && state.connection_count() > 0;
        if wants_to_poll && self.spinner.keeps_polling(wait, now) {
            state.ports.iter_mut().for_each(|port| port.link.stay_awake());
        } else {
            self.expects_traffic = false;
            if !has_work && state.ports.iter_mut().all(|port| port.link.poll_sleep(cx).is_pending())
            {
                let timeouts = state.ports.iter().filter_map(|port| port.protocol.next_timeout());
                let alarm = timeouts.fold(state.driver.next_tick, Time::min);
                state.fall_asleep(endpoint);
                let park = state.driver.park(Mode::Asleep, alarm, cx);
                return if pacing == Some(alarm) { Step::Pace(alarm) } else { park };
            }
        }

        if std::mem::take(&mut state.driver.has_woken_tasks) || !state.deferred.wakers.is_empty() {
            self.handed_over_at = Some(state.driver.call_operations);
            Step::HandOver(state.deferred.wakers.len())
        } else if !tasks_have_run || !progress && state.serving > 0 && state.call_count() > 0 {
            // What `block_on` runs is not in the run queue, and a handler's task may be.
            Step::Yield
        } else {
            // Not while callers on other threads may want the lock.
            let has_lock_to_itself = endpoint.is_single_threaded || state.call_count() == 0;
            if self.expects_traffic && !progress && !has_work && has_lock_to_itself {
                state.watch_links();
            }
            Step::Again { progress: progress || sends }
        }
    }

    fn hand_over(&self, tasks: usize, cx: &mut Context<'_>) {
        // Waking oneself makes no system call, but on a multi-thread runtime it rouses a worker.
        // Several tasks do that anyway, and then a place in the queue behind them lets whichever
        // worker runs dry take the driver, where after a yield it would go to sleep.
        if self.endpoint.is_single_threaded || tasks > 1 {
            cx.waker().wake_by_ref();
        } else {
            yield_to_runtime(cx);
        }
    }

    /// Without a descriptor for the alarm, tokio's timer has to do. Pacers make up for that.
    fn set_pacing_alarm(&mut self, time: Time, now: Time, cx: &mut Context<'_>) -> bool {
        if self.pacing_alarm.is_none() && !self.endpoint.config.host.is_simulated() {
            self.pacing_alarm = Alarm::new().ok();
        }
        self.pacing_alarm.as_mut().is_some_and(|alarm| alarm.set(time, now, cx).is_ok())
    }

    fn poll_timer(&mut self, alarm: Time, now: Time, cx: &mut Context<'_>) -> Poll<()> {
        let instant = tokio::time::Instant::now() + alarm.since(now);
        let (set_for, sleep) =
            self.timer.get_or_insert_with(|| (alarm, Box::pin(tokio::time::sleep_until(instant))));
        // Moving a timer takes the runtime's lock, and one that rings early does no harm.
        if alarm < *set_for || *set_for <= now || sleep.is_elapsed() {
            *set_for = alarm;
            sleep.as_mut().reset(instant);
        }
        sleep.as_mut().poll(cx)
    }
}

/// The driver's own, and the one that it borrows from while it is polled.
const OWN_REFERENCES: usize = 2;

fn tick(endpoint: &Endpoint, state: &mut State, now: Time) {
    // If this end was not running, its peers are not to blame for the time that has passed.
    let judges_peers = !state.driver.has_stalled(now);
    state.close_idle_remotes(now, endpoint.config.idle_timeout);
    for index in PortId::all(&state.ports) {
        let port = &mut state.ports[index];
        port.maintain(now);
        if port.link.is_broken() && port.protocol.connection_count() == 0 {
            port.retire_if_unowned();
        }
        if judges_peers {
            port.protocol.handle_tick(now);
        }
        state.settle(index, true);
    }
    // A lone caller's packets do not pass the driver, but its calls are counted.
    let operations = state.driver.call_operations;
    let has_called =
        std::mem::replace(&mut state.driver.operations_at_tick, operations) != operations;
    if has_called || state.call_count() + state.opening > 0 {
        state.driver.active_at = now;
    }
    let is_quiet = now.since(state.driver.active_at) >= QUIET_AFTER;
    state.driver.next_tick = now
        + match state.connection_count() {
            0 => UNUSED_TICK,
            _ if is_quiet => QUIET_TICK,
            _ => TICK,
        };
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let endpoint = self.endpoint.clone();
        let traces_calls = super::traces_calls();
        let mut now = endpoint.now();
        let mut slice = Slice::new(now);
        loop {
            let step = endpoint.poll_with(&Context::from_waker(cx.waker()), |state| {
                state.ports.iter_mut().for_each(|port| port.traces_calls = traces_calls);
                self.step(&endpoint, state, now, cx)
            });
            match ready!(step) {
                Step::Again { progress } => slice.on_turn(now, progress),
                Step::HandOver(tasks) => {
                    self.hand_over(tasks, cx);
                    return Poll::Pending;
                }
                Step::Yield => break,
                Step::Pace(alarm) if self.set_pacing_alarm(alarm, now, cx) => return Poll::Pending,
                Step::Park(alarm) | Step::Pace(alarm) => match self.poll_timer(alarm, now, cx) {
                    Poll::Ready(()) => break,
                    Poll::Pending => return Poll::Pending,
                },
                Step::Exit => return Poll::Ready(()),
            }
            let calls = self.dispatcher.incoming.len();
            if calls > 0 && self.dispatcher.run(&endpoint, now) {
                self.hand_over(calls, cx);
                return Poll::Pending;
            }
            now = endpoint.now();
            if slice.is_over(now) {
                break;
            }
        }
        yield_to_runtime(cx);
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // They hold user code, which must not be dropped under the lock.
        let _undispatched = self.endpoint.with(|state| {
            state.driver.mode = Mode::Stopped;
            state.ports.iter_mut().for_each(|port| port.retire_if_unowned());
            std::mem::take(&mut state.incoming)
        });
        self.endpoint.leave_defaults();
    }
}
